"""The cases of benchmarks/zoo.py, and how one is compared with its model's own forward."""

import contextlib
import io
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

from evenstep import train
from tests.support.jobs import LABELS, TEMPLATE, WORDS, make_tokenizer, write_rows
from tests.support.launch import Result
from tests.support.tiny_models import AUTO, tiny_model

TOLERANCE = 3e-4
WORD_COUNTS = {"train": (1, 2, 7, 7, 19, 33, 64, 101, 150), "eval": (1, 4, 12, 12, 27, 58, 149)}
TAGS = ["B-X", "B-Y", "O"]


class Case(NamedTuple):
    task: str
    kind: str
    settings: dict[str, Any] = {}
    variant: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.task, self.kind, self.variant]))


AS_THEY_ARE = {
    "text-classification": """albert bart bert big_bird bloom camembert convbert deberta deberta-v2
        distilbert electra ernie flaubert fnet gpt2 llama longformer megatron-bert modernbert mpnet
        nystromformer opt rembert roberta roformer squeezebert t5 t5gemma xlm xlm-roberta xlnet yoso""",
    "token-classification": """albert bert biogpt convbert data2vec-text deberta-v2 eurobert fnet gemma2
        gpt2 ibert layoutlm longformer modernbert mt5 nomic_bert qwen3 roberta roberta-prelayernorm
        xlnet""",
    "causal-lm": """apertus arcee bart biogpt bitnet bloom codegen cohere cohere2 ctrl deepseek_v2
        deepseek_v3 diffllama ernie4_5 exaone4 falcon falcon_mamba gemma gemma2 gemma3_text gemma4 glm glm4
        gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe helium jamba lfm2 llama llama4_text mamba
        minimax ministral mistral mixtral mpt nemotron olmo olmo2 olmo3 olmoe openai-gpt opt persimmon phi
        phi3 phimoe qwen2_moe qwen3 qwen3_moe qwen3_next recurrent_gemma smollm3 stablelm starcoder2
        xglm""",
    "chat": "bloom gemma3_text gpt2 llama mamba mistral qwen3",
    "seq2seq": """bart bigbird_pegasus blenderbot led longt5 m2m_100 marian mbart mt5 mvp pegasus pegasus_x
        plbart prophetnet switch_transformers t5 t5gemma umt5""",
    # Those without BatchNorm, for which a loop over single rows is no reference.
    "image-classification": """beit convnext convnextv2 data2vec-vision dinov2 ijepa poolformer pvt_v2
        segformer swinv2 vit vit_msn""",
}
ROUTER_LOSS = {"output_router_logits": True}
SPARSE = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
CASES = [
    *(Case(task, kind) for task, kinds in AS_THEY_ARE.items() for kind in kinds.split()),
    *(Case("causal-lm", kind, ROUTER_LOSS, "router loss") for kind in ("mixtral", "jetmoe", "qwen3_moe")),
    Case("chat", "mixtral", ROUTER_LOSS, "router loss"),
    Case("seq2seq", "switch_transformers", ROUTER_LOSS | SPARSE, "router loss"),
    *(Case(task, "phi3", LONGROPE, "longrope") for task in ("causal-lm", "chat", "text-classification")),
    Case("causal-lm", "mistral", {"sliding_window": 140}, "long window"),
    Case("causal-lm", "mixtral", {"router_jitter_noise": 0.1}, "jitter"),
    Case("causal-lm", "gpt_neo", {"attention_types": [[["global", "local"], 1]]}),
]


def make_rows(task: str, role: str) -> list[dict[str, Any]]:
    rng, rows = random.Random(role), []
    for number, count in enumerate(WORD_COUNTS[role]):
        words, answer = rng.choices(WORDS, k=count), " ".join(rng.choices(WORDS, k=rng.randint(1, 40)))
        row: dict[str, Any] = {"text": " ".join(words), "label": LABELS[number % 3]}
        if task == "token-classification":
            row = {"tokens": words, "tags": rng.choices(TAGS, k=count)}
        elif task == "seq2seq":
            row = {"source": row["text"], "target": answer}
        elif task == "chat":
            row = {
                "messages": [
                    {"role": "user", "content": row["text"]},
                    {"role": "assistant", "content": answer},
                ]
            }
        rows.append(row)
    return rows


def write_data(task: str, role: str, folder: Path) -> Path:
    if task != "image-classification":
        return write_rows(folder / f"{role}.jsonl", make_rows(task, role))
    for number, row in enumerate(make_rows(task, role)):
        (folder / role / row["label"]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.RandomState(len(row["text"]) + number).randint(
            256, size=(64, 64, 3), dtype=np.uint8
        )
        Image.fromarray(pixels).save(folder / role / row["label"] / f"{number}.png")
    return folder / role


def own_inputs(task: str, role: str, folder: Path, processor: Any) -> Iterator[tuple[dict[str, Tensor], int]]:
    """Each row as the model's own forward takes it, and the count of its targets."""
    if task == "image-classification":
        for file in (folder / role).glob("*/*.png"):
            label = torch.tensor([LABELS.index(file.parent.name)])
            yield {**processor(Image.open(file), return_tensors="pt"), "labels": label}, 1
        return
    for row in make_rows(task, role):
        if task == "text-classification":
            ids, labels = processor.encode(row["text"]), LABELS.index(row["label"])
        elif task == "token-classification":
            ids, labels = (
                processor.encode(" ".join(row["tokens"])),
                [-100, *map(TAGS.index, row["tags"]), -100],
            )
        elif task == "seq2seq":
            ids, labels = processor.encode(row["source"]), processor.encode(row["target"])
        else:
            turns = [f"{turn['role']} {turn['content']}" for turn in row.get("messages", ())]
            ids = processor.encode((" </s> ".join(turns) or row["text"]) + " </s>")
            first = ids.index(processor.convert_tokens_to_ids("assistant")) + 1 if turns else 1
            labels = [-100] * first + ids[first:]
        inputs = {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}
        yield inputs, int((inputs["labels"] != -100).sum())


def row_by_row(case: Case, folder: Path, processor: Any) -> list[float]:
    model = getattr(transformers, AUTO[case.task]).from_pretrained(folder / "model").eval()
    losses = []
    for role in WORD_COUNTS:
        total, count = torch.zeros(()), 0
        for inputs, targets in own_inputs(case.task, role, folder, processor):
            if (case.task, case.kind) == ("causal-lm", "bart"):  # as a decoder, it doesn't shift its labels
                inputs["labels"] = inputs["labels"].roll(-1)
            total, count = total + model(**inputs).loss * targets, count + targets
        losses.append(total / count)
    losses[0].backward()
    norm = torch.nn.utils.get_total_norm(
        [weight.grad for weight in model.parameters() if weight.grad is not None]
    )
    return [losses[0].item(), norm.item(), losses[1].item()]


def save_model(case: Case, folder: Path) -> Any:
    """Returns its tokenizer or image processor."""
    names = TAGS if case.task == "token-classification" else LABELS
    labels = {"id2label": dict(enumerate(names))} if "classification" in case.task else {}
    tiny_model(case.task, case.kind, **labels, **case.settings).save_pretrained(folder)
    if case.task == "image-classification":
        processor = transformers.ViTImageProcessorPil(size={"height": 64, "width": 64})
    else:
        single = {"seq2seq": "$A </s>", "causal-lm": "$A", "chat": "$A"}.get(case.task, "<s> $A </s>")
        processor = make_tokenizer(single, pad_token="<pad>", chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    return processor


def job_of(case: Case, folder: Path) -> list[Any]:
    flags = ["--task", case.task, "--model", folder / "model"]
    flags += [
        word for role in WORD_COUNTS for word in (f"--{role}_data", write_data(case.task, role, folder))
    ]
    return [*flags, "--batch_size", 9, "--max_steps", 1, "--learning_rate", 0, "--report_to", "none"]


def one_step(folder: Path, *flags: Any) -> Result:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train.main([str(flag) for flag in (*flags, "--output_dir", folder)])
    return Result(0, output.getvalue(), folder)


def errors_of(run: Result, expected: list[float]) -> list[float]:
    found = [run.steps[0]["loss"], run.steps[0]["grad_norm"], run.metrics["loss"]]
    return [abs(ours / theirs - 1) for ours, theirs in zip(found, expected)]


def compare(case: Case, folder: Path) -> tuple[list[float], Result]:
    """Without dropout. The three relative errors, and the run."""
    processor = save_model(case, folder / "model")
    run = one_step(folder / "run", *job_of(case, folder), "--dropout", 0, "--max_new_tokens", 2)
    expected = row_by_row(case, folder, processor)  # second: XLA must start before any backward pass
    return errors_of(run, expected), run


def compare_with_dropout(case: Case, folder: Path, *more: Any) -> tuple[list[float], Result]:
    """The step as planned, against one without fast paths and, if its draws are keyed, a row at a time."""
    save_model(case, folder / "model")
    flags = [*job_of(case, folder), "--dropout", 0.1, "--max_new_tokens", 0, *more]
    run = one_step(folder / "dropout", *flags)
    by_row = [] if "virtual device" in run.output else ["--max_micro_batch_size", 1]
    plain = one_step(folder / "plain", *flags, *by_row, "--fast_paths", "false")
    return errors_of(run, [plain.steps[0]["loss"], plain.steps[0]["grad_norm"]]), run
