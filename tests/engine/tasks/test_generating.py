import json
import shutil

import pytest
import sacrebleu
import torch
import transformers

from evenstep.lib.errors import UserError
from tests.support.encoding import byte_tokenizer, encoded, saved, scripted_llama
from tests.support.jobs import EXACT, write_rows
from tests.support.launch import read_lines, train


@pytest.mark.parametrize(("task", "beams"), [("seq2seq", 1), ("seq2seq", 3), ("chat", 1)])
def test_generation_matches_one_row_at_a_time(tiny, tmp_path, task, beams):
    flags = [
        *tiny.job(task),
        "--num_beams",
        beams,
        *["--prefix", "salt "] * (task == "seq2seq"),
        "--max_steps",
        60,
        "--learning_rate",
        0.02,
    ]
    flags += ["--train_data", tiny.data(task, 7, 1), "--dropout", 0]  # so that it has something to say
    run = train(tmp_path, *flags, "--metrics", "bleu", "chrf", processes=2).ok()
    auto = transformers.AutoModelForCausalLM if task == "chat" else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "model"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
    )
    texts, cut_off = [], 0
    for row in read_lines(tiny.data(task, 7, 1)):
        if task == "chat":
            prompt = tokenizer.apply_chat_template(
                row["messages"][:-1], tokenize=False, add_generation_prompt=True
            )
        ids = torch.tensor([tokenizer(prompt if task == "chat" else "salt " + row["source"])["input_ids"]])
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, num_beams=beams)[0]
        new = new[ids.shape[1] if task == "chat" else 1 :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
        cut_off += len(new) == 6
    assert [line["prediction"] for line in run.predictions] == texts and any(texts)
    references = [[line["label"] for line in run.predictions]]
    assert run.metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
    assert run.metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
    assert run.metrics["hit_length_limit"] == cut_off


def generated(result):
    task, rows = result.task, result.split.rows
    tokens = task.predict(result.model(), None, task.collate(list(result.split.examples.data), None))
    return [task.decode(row, [one])["prediction"] for row, one in zip(rows, tokens.tolist())]


@pytest.fixture
def hesitant(tmp_path):
    """After its first `y`, it only just prefers to stop."""
    tokenizer = byte_tokenizer()
    table = {None: {"y": 20}, "y": {"</s>": 10, "!": 9.7}, "!": {"</s>": 20}}
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * n, "completion": "y"} for n in (1, 30, 9)])

    def load(*flags, **generation):
        folder = saved(tmp_path / "model", tokenizer, scripted_llama(tokenizer, table, **generation))
        return encoded("chat", folder, rows, *flags, script="eval")

    return load


def test_inherited_settings_dont_see_the_padding(hesitant):
    assert generated(hesitant(repetition_penalty=1.1)) == ["y"] * 3
    assert generated(hesitant(min_length=21)) == ["y!", "y", "y"]  # the first prompt has 19 tokens


def test_inherited_settings_are_named_and_a_flag_overrides_them(hesitant):
    result = hesitant(min_new_tokens=2)
    assert generated(result) == ["y!"] * 3
    assert "min_new_tokens=2 (--generation_settings" in result.task.decided["Decoding"]
    assert generated(hesitant("--generation_settings", "min_new_tokens=0", min_new_tokens=2)) == ["y"] * 3
    with pytest.raises(UserError, match="--generation_settings min_lenght=0"):
        hesitant("--generation_settings", "min_lenght=0").model()


def test_a_limit_that_the_model_has_no_room_for_is_named(hesitant):
    result = hesitant("--max_new_tokens", 5000)  # the model has 2,048 positions
    assert result.model().generation_config.max_new_tokens == 1024
    assert "the 1,024 new tokens" in result.task.decided["Decoding"]
    assert hesitant("--max_new_tokens", 5000, "--max_length", 48).task.new_tokens == 2000
    assert hesitant("--max_new_tokens", 1500, "--max_length", 48).task.new_tokens == 1500


def test_a_model_is_saved_with_settings_that_transformers_refuses_to_write(tiny, tmp_path):
    base = shutil.copytree(tiny.model("gpt2"), tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"do_sample": False, "temperature": 0.9}))
    run = train(tmp_path / "run", *tiny.job("causal-lm"), "--model", base, *EXACT, "--max_steps", 1).ok()
    assert transformers.GenerationConfig.from_pretrained(run.folder / "model").temperature == 0.9
