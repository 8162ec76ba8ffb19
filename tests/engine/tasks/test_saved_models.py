"""model/ is the model that was scored. The card's code loads it, with nothing of evenstep."""

from functools import cache

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from evenstep.lib.errors import UserError
from tests.support.checkout import loaded_by_card
from tests.support.encoding import encoded, saved
from tests.support.jobs import EXACT, MODELS, make_model, write_rows
from tests.support.launch import evaluate, read_lines, train

FORMS = {"whole": [], "adapter": ["--lora"], "merged": ["--lora", "--merge_lora"]}
ON_THE_HEAD = {
    "causal-lm": ["c_attn", "lm_head"],
    "chat": ["q_proj", "embed_tokens"],
    "seq2seq": ["q", "lm_head"],
}
LIMIT = 12


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @cache
    def save(task, tied, added=False):
        torch.manual_seed(0)
        model, tokenizer = make_model(MODELS[task])
        if not tied:
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 3)
            model.config.tie_word_embeddings = False
        if added:
            tokenizer.add_tokens([f"new{number}" for number in range(9)])
        return saved(tmp_path_factory.mktemp("base"), *filter(None, (model, tokenizer)))

    return save


def loss_and_targets(task, row, model, tokenizer):
    """By the model's own loss, and the limit, prefix and labels that were saved with it."""
    number = model.config.label2id.get
    if task == "image-classification":
        inputs, labels = tokenizer(Image.open(row), return_tensors="pt"), [number(row.parent.name)]
    elif task == "text-classification":
        inputs, labels = tokenizer(row["text"], truncation=True, return_tensors="pt"), [number(row["label"])]
    elif task == "token-classification":
        inputs = tokenizer(" ".join(row["tokens"]), return_tensors="pt")
        labels = [[-100, *map(number, row["tags"]), -100]]
    elif task == "seq2seq":
        inputs = tokenizer(model.config.prefix + row["source"], truncation=True, return_tensors="pt")
        labels = [tokenizer(row["target"], truncation=True)["input_ids"]]
    else:
        text = (
            tokenizer.apply_chat_template(row["messages"], tokenize=False)
            if task == "chat"
            else row["text"] + " </s>"
        )
        inputs, speaker, labels = tokenizer(text, return_tensors="pt"), None, [[-100]]
        for word, token in zip(text.split(), inputs["input_ids"][0, 1:].tolist()):
            speaker = word if word in ("user", "assistant", "</s>") else speaker
            labels[0].append(token if task != "chat" or speaker == "assistant" else -100)
    labels = torch.tensor(labels)
    return model(**inputs, labels=labels).loss.item(), int((labels != -100).sum())


def assert_reloads(run, task, rows, monkeypatch):
    names = loaded_by_card(run.ok().folder / "model", monkeypatch)
    tokenizer = names.get("processor") or names["tokenizer"]
    losses = [loss_and_targets(task, row, names["model"].eval(), tokenizer) for row in rows]
    mean = sum(loss * count for loss, count in losses) / sum(count for _, count in losses)
    assert mean == pytest.approx(run.metrics["loss"], abs=1e-4)
    return names


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("task", "tied"),
    [(task, tied) for task in MODELS for tied in (True, False) if tied or task in ON_THE_HEAD],
)
def test_the_saved_model_has_the_runs_loss(tiny, base, tmp_path, monkeypatch, task, tied, form):
    flags = [*tiny.job(task), "--model", base(task, tied), *FORMS[form], *EXACT, "--max_steps", 3]
    flags += ["--lora_target_modules", *ON_THE_HEAD[task]] if task in ON_THE_HEAD and form != "whole" else []
    flags += ["--max_length", LIMIT] if task in ("text-classification", "seq2seq") else []
    run = train(tmp_path, *flags, *["--prefix", "salt "] * (task == "seq2seq"), "--learning_rate", 0.5)
    data = tiny.data(task, 7, 1)
    rows = sorted(data.rglob("*.png")) if data.is_dir() else read_lines(data)
    predict = assert_reloads(run, task, rows, monkeypatch)["predict"]
    expected = [line["prediction"] for line in run.predictions]
    if task == "seq2seq":
        assert [predict(row["source"]) for row in rows] == expected
    if task == "text-classification":
        assert "truncated" in run.output
        assert [one["label"] for one in predict([row["text"] for row in rows], truncation=True)] == expected


@pytest.mark.parametrize(
    ("tied", "form"), [(True, "whole"), *((t, f) for t in (True, False) for f in ("adapter", "merged"))]
)
def test_the_embedding_grows_with_added_tokens(tiny, base, tmp_path, monkeypatch, tied, form):
    rows = [{"text": "sun new8 rain new8"}, {"text": "new8 hill"}]
    data, folder = write_rows(tmp_path / "rows.jsonl", rows), base("causal-lm", tied, added=True)
    flags = [
        *tiny.job("causal-lm"),
        "--model",
        folder,
        "--train_data",
        data,
        "--eval_data",
        data,
        *FORMS[form],
    ]
    run = train(tmp_path / "run", *flags, *EXACT, "--max_steps", 3)
    model = assert_reloads(run, "causal-lm", rows, monkeypatch)["model"]
    assert "grows from 32 to 34 rows" in run.output
    start = encoded("causal-lm", folder, data).model().get_input_embeddings()
    assert (model.get_input_embeddings()(torch.tensor([33])) - start.weight[33]).abs().max() > 1e-4


def test_growing_keeps_a_head_that_the_config_wrongly_calls_tied(base, tmp_path):
    folder = base("seq2seq", False, added=True)
    data = write_rows(tmp_path / "rows.jsonl", [{"source": "sun", "target": "new8"}])
    grown = encoded("seq2seq", folder, data).model().lm_head.weight
    assert len(grown) == 34 and torch.equal(
        grown[:32], load_file(folder / "model.safetensors")["lm_head.weight"]
    )
    with pytest.raises(UserError, match="without --lora"):
        encoded("seq2seq", folder, data, "--lora").model()


def test_merging_into_barts_head_leaves_its_other_embeddings_whole(tiny, tmp_path):
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    bart = transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=32, **sizes))
    flags = ["--lora", "--merge_lora", "--lora_target_modules", "lm_head"]
    result = encoded("seq2seq", saved(tmp_path, bart, make_model("t5")[1]), tiny.data("seq2seq", 7), *flags)
    model, inputs = result.model(), {"input_ids": torch.tensor([[8, 9]]), "labels": torch.tensor([[9, 1]])}
    torch.nn.init.normal_(model.lm_head.lora_B["default"].weight)
    logits = model(**inputs).logits
    result.task.save(model, tmp_path)
    torch.testing.assert_close(type(bart).from_pretrained(tmp_path)(**inputs).logits, logits)


def test_tokens_that_the_data_doesnt_use_change_nothing(tiny, base):
    result = encoded("causal-lm", base("causal-lm", True, added=True), tiny.data("causal-lm", 7))
    assert result.model().config.vocab_size == 32


def test_an_adapter_keeps_batch_norms_statistics(tiny, tmp_path):
    flags = [*tiny.job("image-classification"), "--model", tiny.model("resnet"), "--image_size", 28, *EXACT]
    run = train(
        tmp_path / "run", *flags, "--lora", "--lora_target_modules", "convolution", "--max_steps", 2
    ).ok()
    assert evaluate(tmp_path / "out", "--model", run.folder).ok().metrics == pytest.approx(run.metrics)


def test_an_adapters_head_follows_its_names_and_its_length_limit_isnt_passed_on(tiny, tmp_path):
    task, data = "text-classification", tiny.data("text-classification", 11)
    train(tmp_path, *tiny.job(task), *EXACT, "--lora", "--max_steps", 1, "--max_length", LIMIT).ok()
    same, other = (
        encoded(task, tmp_path, data, *flags) for flags in ([], ["--labels", "red", "pink", "green", "blue"])
    )
    ids = torch.tensor([[3, 8, 9, 1]])
    torch.testing.assert_close(other.model()(ids).logits[0, [3, 2, 0]], same.model()(ids).logits[0])
    assert same.task.max_length == 64
