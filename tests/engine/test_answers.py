"""Real models on public data, against results measured with plain one-process transformers code.

They read the data from ../shared/data, beside the checkout, and skip without it.
"""

import pytest

from tests.support.launch import ROOT, SHARED, evaluate, train

DATA = SHARED / "data"
pytestmark = [pytest.mark.answers, pytest.mark.skipif(not DATA.exists(), reason="needs the public data sets")]


def scored(folder, model, data, *flags, processes):
    run = evaluate(
        folder, "--model", model, "--eval_data", DATA / data, *flags, processes=processes, timeout=900
    )
    print(run.ok().metrics)
    return run.metrics


@pytest.mark.parametrize("processes", [1, 3])
def test_sst2(tmp_path, processes):
    metrics = scored(
        tmp_path,
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sst2/dev.tsv",
        processes=processes,
    )
    assert metrics["accuracy"] == pytest.approx(794 / 872) and metrics["loss"] == pytest.approx(
        0.390203, abs=1e-4
    )


@pytest.mark.parametrize("processes", [1, 3])
def test_wikitext(tmp_path, processes):
    metrics = scored(tmp_path, "distilbert/distilgpt2", "wikitext2/first101.jsonl", processes=processes)
    assert metrics["targets"] == 9304 and metrics["loss"] == pytest.approx(4.485409, abs=1e-4)


@pytest.mark.parametrize("processes", [1, 2])
def test_conll(tmp_path, processes):
    metrics = scored(tmp_path, "dslim/bert-base-NER", "conll2003/eng.testa", processes=processes)
    assert metrics["targets"] == 51362 and metrics["f1"] == pytest.approx(0.95147, abs=0.001)


@pytest.mark.parametrize("processes", [1, 2])
def test_multi30k(tmp_path, processes):
    flags = ["--eval_targets", DATA / "multi30k/val.de.gz", "--prefix", "translate English to German: "]
    metrics = scored(tmp_path, "google-t5/t5-small", "multi30k/val.en.gz", *flags, processes=processes)
    assert (metrics["bleu"], metrics["chrf"]) == pytest.approx((30.70, 58.40), abs=0.1)


@pytest.mark.parametrize("processes", [1, 2])
def test_xquad(tmp_path, processes):
    model, task = (
        "distilbert/distilbert-base-cased-distilled-squad",
        "question_answering.py:QuestionAnswering",
    )
    flags = ["--task", f"{ROOT}/examples/{task}"]
    metrics = scored(tmp_path, model, "xquad/dev.json", *flags, processes=processes)
    assert (metrics["exact_match"], metrics["f1"]) == pytest.approx((116 / 153, 0.82535), abs=1e-5)


@pytest.mark.parametrize("processes", [1, 3])
def test_banking77(tmp_path, processes):
    flags = ["--model", "google/bert_uncased_L-2_H-128_A-2", "--batch_size", 32, "--learning_rate", 1e-3]
    flags += ["--train_data", DATA / "banking77/train.csv", "--eval_data", DATA / "banking77/test.csv"]
    metrics = train(tmp_path, *flags, processes=processes, timeout=900).ok().metrics
    print(metrics)
    assert metrics["accuracy"] >= 0.80
