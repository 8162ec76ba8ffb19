"""QLoRA, with the real bitsandbytes on the CPU."""

import importlib.util
import re

import pytest
import torch
import transformers

from evenstep.bases import four_bits
from tests.support import faults
from tests.support.jobs import DROPPING, assert_identical_weights, assert_same_run
from tests.support.launch import evaluate, read_lines, train

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs the extra qlora")

QLORA = (*DROPPING, "--lora", "--load_in_4bit", "--lora_dropout", 0.1, "--learning_rate", 0.5)
QLORA += ("--batch_size", 5, "--max_steps", 4)


def on_a_processor_with_bf16():
    """There bitsandbytes repacks a layer when it is first evaluated, for a kernel with no backward pass."""
    import bitsandbytes

    bitsandbytes.nn.modules.has_avx512bf16 = lambda: True


def without_bitsandbytes():
    four_bits.find_spec = lambda name: None


def loss_by_the_card(folder, rows):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace('folder = "."', f"folder = {str(folder)!r}"), names := {})
    for part in names["model"].modules():
        part.support_avx512bf16_for_cpu = False
    ids = [torch.tensor([names["tokenizer"](row["text"])["input_ids"] + [1]]) for row in rows]
    total = sum(names["model"](one, labels=one).loss.item() * (one.shape[1] - 1) for one in ids)
    return total / sum(one.shape[1] - 1 for one in ids), names["model"]


@pytest.mark.parametrize("model", ["llama", "gpt2"])  # the second keeps its matrices transposed
def test_it_trains_resumes_evaluates_and_merges(tiny, tmp_path, model):
    job = *tiny.job("language-model"), "--model", tiny.model(model), *QLORA
    run = train(tmp_path / "one", *job).ok()
    plain = train(tmp_path / "plain", *job, "--load_in_4bit", "false").ok()
    assert 1e-4 < abs(run.steps[0]["loss"] - plain.steps[0]["loss"]) < 0.5 and "in 4 bits" in run.output

    stopped = train(tmp_path / "run", *job, hooks=[faults.signal_in_step(2), on_a_processor_with_bf16])
    assert stopped.status == 143, stopped.output
    assert_identical_weights(train(stopped.folder, "--resume"), run)
    assert_same_run(train(tmp_path / "two", *job, processes=2), run)

    rows = read_lines(tiny.data("causal-lm", 7, 1))
    for kind, flags in {"Linear4bit": [], "merged": ["--merge_lora"]}.items():
        train(run.folder, "--resume", *flags).ok()
        again = evaluate(tmp_path / kind, "--model", run.folder).ok()
        loss, loaded = loss_by_the_card(run.folder / "model", rows)
        assert [again.metrics["loss"], loss] == pytest.approx([run.metrics["loss"]] * 2, rel=1e-5)
        assert any(type(part).__name__ == "Linear4bit" for part in loaded.modules()) == (not flags)


def test_a_classifiers_new_head_stays_whole_in_mixed_precision(tiny, tmp_path):
    job = *tiny.job("classifier"), *QLORA, "--labels", "red", "green", "blue", "grey"
    run, narrow = (train(tmp_path / kind, *job, "--mixed_precision", kind).ok() for kind in ("no", "bf16"))
    assert 0 < abs(narrow.steps[0]["loss"] - run.steps[0]["loss"]) < 0.05
    assert run.weights["base_model.model.classifier.weight"].shape == (4, 16)
    assert evaluate(tmp_path / "again", "--model", run.folder).ok().metrics == pytest.approx(run.metrics)


def test_a_head_that_was_loaded_with_another_size_is_made_anew():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 4))
    model[1].weight = torch.nn.Parameter(torch.zeros(3, 2))
    assert four_bits.renew_misfits(model) == {"1.weight"} and model(torch.ones(2)).shape == (4,)


def test_a_model_that_is_stored_in_4_bits_needs_no_flag(tiny, tmp_path):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    source, job = tiny.model("llama"), (*tiny.job("language-model"), *QLORA)
    settings = {"quantization_config": nf4, "dtype": torch.float32, "device_map": "cpu"}
    transformers.AutoModelForCausalLM.from_pretrained(source, **settings).save_pretrained(tmp_path / "nf4")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path / "nf4")
    run = train(tmp_path / "stored", *job, "--model", tmp_path / "nf4", "--load_in_4bit", "false")
    assert_same_run(run, train(tmp_path / "run", *job, "--model", source).ok())
    assert evaluate(tmp_path / "again", "--model", run.folder).ok().metrics == pytest.approx(run.metrics)


@pytest.mark.parametrize(
    ("flags", "hooks", "words"),
    [
        (["--lora", "false", "--lora_dropout", 0], [], "Add --lora"),
        (["--from_scratch"], [], "pretrained weights"),
        ([], [faults.fsdp_on_cpu()], "under FSDP"),
        ([], [faults.on_pretend_device("tpu")], "on a TPU"),
        ([], [without_bitsandbytes], ".[qlora]"),
    ],
)
def test_where_it_cannot_work_it_is_refused_at_the_start(tiny, tmp_path, flags, hooks, words):
    train(tmp_path / "run", *tiny.job("language-model"), *QLORA, *flags, hooks=hooks).refused(words)
    assert not (tmp_path / "run").exists()
