import pytest
import transformers

from evenstep.cli.flags import read_config
from evenstep.engine.model.building import make_task
from evenstep.lib.errors import UserError
from tests.support.encoding import encoded, saved
from tests.support.jobs import write_rows
from tests.support.launch import train


def test_the_prefix_goes_before_the_source_and_stays_with_the_model(tiny, tmp_path):
    train(tmp_path, *tiny.job("seq2seq"), "--prefix", "salt ", "--max_steps", 1).ok()
    task = make_task(read_config("eval", ["--model", str(tmp_path / "model")]))
    example = task.encode({"text": "sun", "label": "rain hill"})
    assert (task.show(example.data), example.targets) == ("salt sun </s> -> [[rain hill </s>]]", 3)


def test_an_end_token_comes_once_and_targets_with_unknown_tokens_are_counted(tiny, tmp_path):
    rows = [{"source": "sun </s>", "target": target} for target in ("rain </s>", "{ rain }", "{")]
    result = encoded("seq2seq", tiny.model("t5"), write_rows(tmp_path / "rows.jsonl", rows))
    assert result.shown[0] == "sun </s> -> [[rain </s>]]"
    assert "2 of 3 rows have a target with characters" in result.warnings and "line 2" in result.warnings


def multilingual(name):
    t, tokens = transformers, ["<s>", "<pad>", "</s>", "<unk>", "a", "b", "▁"]
    if name == "nllb":
        tokenizer = t.NllbTokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    else:
        tokenizer = getattr(t, name)(vocab=[(token, 0.0) for token in tokens])
    kind = t.M2M100ForConditionalGeneration if name == "nllb" else t.MBartForConditionalGeneration
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    return tokenizer, kind(
        kind.config_class(vocab_size=len(tokenizer), d_model=16, decoder_start_token_id=2, **sizes)
    )


@pytest.mark.parametrize(
    ("name", "codes", "shown"),
    [
        ("nllb", ("fra_Latn", "deu_Latn"), "fra_Latn a</s> -> [[deu_Latn b</s>]]"),
        ("MBart50Tokenizer", ("fr_XX", "de_DE"), "fr_XX a</s> -> [[de_DE b</s>]]"),
        ("MBartTokenizer", ("fr_XX", "de_DE"), "a</s>fr_XX -> [[b</s>de_DE]]"),
    ],
)
def test_language_codes_mark_both_sides_begin_the_output_and_are_saved(tmp_path, name, codes, shown):
    base = saved(tmp_path / "base", *multilingual(name))
    rows = write_rows(tmp_path / "rows.jsonl", [{"source": "a", "target": "b"}])
    with pytest.raises(UserError, match="needs --source_lang and --target_lang"):
        encoded("seq2seq", base, rows)
    with pytest.raises(UserError, match=f"Give --target_lang .*`{codes[1]}`"):
        encoded("seq2seq", base, rows, "--source_lang", codes[0], "--target_lang", "de")
    result = encoded("seq2seq", base, rows, "--source_lang", codes[0], "--target_lang", codes[1])
    assert result.shown == [shown]

    (folder := tmp_path / "saved").mkdir()
    result.task.save(result.model(), folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer("a", return_tensors="pt")
    output = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(**inputs, max_new_tokens=3)
    assert inputs["input_ids"].tolist() == [result.split.examples.data[0]["input_ids"]]
    assert codes[1] in tokenizer.convert_ids_to_tokens(output[0, :2])


def test_targets_whose_line_breaks_the_tokenizer_lacks_are_counted(tiny, tmp_path):
    rows = [{"source": "sun", "target": target} for target in ("rain hill\n", "rain\nhill")]
    result = encoded("seq2seq", tiny.model("t5"), write_rows(tmp_path / "rows.jsonl", rows))
    assert "1 of 2 rows have a target with characters" in result.warnings and "line 2" in result.warnings
