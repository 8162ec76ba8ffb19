"""Tiny models and data, made here, for every task."""

import json
import random
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from evenstep.cli.task_classes import BUILT_IN_TASKS, task_class
from tests.support.launch import ROOT

MODELS = {
    "text-classification": "bert",
    "causal-lm": "gpt2",
    "chat": "llama",
    "seq2seq": "t5",
    "token-classification": "bert",
    "image-classification": "vit",
}
BUILT_IN = tuple(name for name in MODELS if name in BUILT_IN_TASKS)
OWN = {"classifier": ("Classifier", "text-classification"), "language-model": ("LanguageModel", "causal-lm")}
"""Jobs of support/tasks.py: the class, and the built-in task whose kind of rows and model it takes."""

AROUND_BERT = {
    "question-answering": ("question_answering.py:QuestionAnswering", "--max_length", 14),
    "masked-lm": ("masked_lm.py:MaskedLM", "--max_length", 12),
    "sentence-embedding": ("sentence_embedding.py:SentenceEmbedding", "--group_size", 3),
}
"""Examples, with flags that give their rows several windows, or a last group that is short."""

JOBS = (*BUILT_IN, "lora", "translation-example", "coordinates-example", *AROUND_BERT)
WORDS = "sun rain hill road boat tree bird lamp salt door milk wind stone bread chair river".split()  # noqa: SIM905
LABELS = ["blue", "green", "red"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
EXACT = (
    "--dropout",
    0,
    "--optim",
    "sgd",
    "--learning_rate",
    0.05,
    "--logging_steps",
    1,
    "--report_to",
    "none",
)
DROPPING = (*EXACT, "--dropout", 0.2)

# Large weights make the losses uneven, as a trained model's are. Otherwise a mean of means hardly shows.
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}


def needs(task):
    """A built-in task's name. A test that is about a task that was deleted is skipped."""
    if task not in BUILT_IN_TASKS:
        pytest.skip(f"needs the task {task}")
    return task


def layouts_of(task):
    return task_class(own_task(OWN[task][0]) if task in OWN else needs(task)).layouts


def own_task(name, file="tasks"):
    return f"{ROOT}/tests/support/{file}.py:{name}"


def sentence(rng, most=14):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def make_row(task, rng, index):
    if task == "token-classification":
        words = sentence(rng).split()
        return {"tokens": words, "tags": [rng.choice(["O", "B-X", "B-Y"]) for _ in words]}
    if task == "chat":
        roles = ["user", "assistant"] * rng.randint(1, 2)
        return {"messages": [{"role": role, "content": sentence(rng, 5)} for role in roles]}
    if task == "question-answering":
        context = sentence(rng)
        answer = " ".join(context.split()[index % 3 - 3 :][:2])
        return {"question": sentence(rng, 3), "context": context, "answers": [answer]}
    if task == "dpo":
        return {"prompt": sentence(rng, 6)} | {key: f" {sentence(rng, 8)}" for key in ("chosen", "rejected")}
    if task in ("seq2seq", "sentence-embedding"):
        return {"source": sentence(rng), "target": sentence(rng, 9)}
    return {"text": sentence(rng)} | (
        {} if task in ("causal-lm", "masked-lm") else {"label": LABELS[index % 3]}
    )


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_tokenizer(single="$A", **special):
    names = ["<pad>", "</s>", "<unk>", "<s>", "user", "assistant", "system", *WORDS, "##s", "##y"]
    tokenizer = Tokenizer(models.WordPiece({name: i for i, name in enumerate(names)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single, pair=f"{single} $B:1 </s>:1", special_tokens=[("<s>", 3), ("</s>", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>", **special
    )


def make_model(name):
    t, text = transformers, {"vocab_size": 32, "max_position_embeddings": 64, **SHAPE}
    if name == "bert":
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer = make_tokenizer(
            "<s> $A </s>", pad_token="<pad>", mask_token="system", model_input_names=inputs
        )
        return t.BertForSequenceClassification(
            t.BertConfig(intermediate_size=32, num_labels=3, **text)
        ), tokenizer
    if name == "gpt2":
        return t.GPT2LMHeadModel(t.GPT2Config(bos_token_id=1, eos_token_id=1, **text)), make_tokenizer()
    if name == "llama":  # as SmolLM2: saved in bf16, with no generation markers, and pad equal to end
        config = t.LlamaConfig(intermediate_size=32, tie_word_embeddings=True, eos_token_id=1, **text)
        return t.LlamaForCausalLM(config).bfloat16(), make_tokenizer(pad_token="</s>", chat_template=TEMPLATE)
    if name == "t5":
        config = t.T5Config(
            vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0
        )
        return t.T5ForConditionalGeneration(config), make_tokenizer("$A </s>", pad_token="<pad>")
    if name == "vit":
        return t.ViTForImageClassification(
            t.ViTConfig(image_size=16, patch_size=8, intermediate_size=32, **SHAPE)
        ), None
    config = t.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 8, 8], depths=[1, 1, 1, 1], layer_type="basic"
    )
    return t.ResNetForImageClassification(config), None


class Tiny:
    def __init__(self, folder):
        self.folder = folder
        self.model, self.data = cache(self._model), cache(self._data)

    def _model(self, name):
        torch.manual_seed(0)
        for part in filter(None, make_model(name)):
            part.save_pretrained(self.folder / name)
        return self.folder / name

    def _data(self, task, count, seed=0):
        path, rng = self.folder / f"{task}-{count}-{seed}", random.Random(seed)
        if task != "image-classification":
            return write_rows(
                path.with_suffix(".jsonl"), [make_row(task, rng, index) for index in range(count)]
            )
        for index in range(count):
            (path / LABELS[index % 3]).mkdir(parents=True, exist_ok=True)
            pixels = np.random.RandomState([seed, index]).randint(256, size=(rng.randint(12, 30), 20, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path / LABELS[index % 3] / f"{index}.png")
        return path

    def job(self, name, rows=11, held=7):
        """By default, batches of 5 leave a last one of one row."""
        if name == "coordinates-example":
            return ["--task", f"{ROOT}/examples/coordinates_cnn.py:Coordinates", "--images", rows + 1]
        if name == "pictures":
            return ["--task", own_task("Pictures"), "--pictures", rows + 1]
        if name in AROUND_BERT:
            (task, *flags), times = AROUND_BERT[name], 3 if name == "sentence-embedding" else 1
            data = [
                "--train_data",
                self.data(name, rows * times - 1),
                "--eval_data",
                self.data(name, held, 1),
            ]
            return ["--task", f"{ROOT}/examples/{task}", "--model", self.model("bert"), *data, *flags]
        if name in ("dpo", "distillation"):
            kind, teacher = (
                ("dpo", []) if name == "dpo" else (needs("causal-lm"), ["--teacher", self.model("llama")])
            )
            data = ["--train_data", self.data(kind, rows), "--eval_data", self.data(kind, held, 1), *teacher]
            task = f"{ROOT}/examples/{name}.py:{'DPO' if name == 'dpo' else 'Distillation'}"
            return ["--task", task, "--model", self.model("gpt2"), *data]
        if name == "adapters":
            return [*self.job("language-model", rows, held), "--model", self.model("llama"), "--lora"]
        kind = (
            OWN[name][1]
            if name in OWN
            else {"lora": "chat", "translation-example": "seq2seq"}.get(name, name)
        )
        data = [
            "--train_data",
            self.data(kind, rows),
            "--eval_data",
            self.data(kind, held, 1),
            "--max_new_tokens",
            6,
        ]
        if name == "translation-example":
            return ["--task", f"{ROOT}/examples/translation_transformer.py:Translation", "--width", 16, *data]
        extra = {"lora": ["--lora"], "image-classification": ["--augment", "flip", "crop"]}.get(name, [])
        task = own_task(OWN[name][0]) if name in OWN else needs(kind)
        return ["--task", task, "--model", self.model(MODELS[kind]), *data, *extra]


def assert_same_steps(run, reference):
    assert [line["step"] for line in run.steps] == [line["step"] for line in reference.steps]
    for key in ("loss", "grad_norm", "examples", "targets", "learning_rate"):
        assert [line[key] for line in run.steps] == pytest.approx(
            [line[key] for line in reference.steps], rel=1e-4
        ), key


def assert_same_predictions(run, reference):
    assert run.metrics == pytest.approx(reference.metrics, rel=1e-4)
    assert len(run.predictions) == len(reference.predictions)
    for line, expected in zip(run.predictions, reference.predictions):
        assert line.keys() == expected.keys()
        for key, value in expected.items():
            is_number = isinstance(value[0] if value and isinstance(value, list) else value, float)
            assert line[key] == (pytest.approx(value, rel=1e-4, abs=1e-6) if is_number else value)


def assert_same_run(run, reference):
    assert_same_steps(run.ok(), reference)
    torch.testing.assert_close(run.weights, reference.weights, atol=1e-5, rtol=0)
    assert_same_predictions(run, reference)


def assert_identical_weights(run, reference):
    torch.testing.assert_close(run.ok().weights, reference.weights, atol=0, rtol=0)


def line_job(folder, rows=20):
    """The slope climbs steadily towards 2. It passes 1, which held.jsonl wants, at step 6."""
    task = shutil.copy(ROOT / "tests/support/line_task.py", folder / "line.py")
    data = write_rows(folder / "rows.jsonl", [{"x": 1 + index / 1000, "y": 2} for index in range(rows)])
    write_rows(folder / "held.jsonl", [{"x": 1, "y": 1}])
    steady = ["--lr_scheduler_type", "constant", "--max_grad_norm", 0, "--learning_rate", 0.055]
    return ["--task", f"{task}:Line", "--train_data", data, *EXACT, *steady, "--max_steps", 6, "--resume"]


def edit(path, old, new):
    text = path.read_text()
    assert old in text, text
    path.write_text(text.replace(old, new))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
