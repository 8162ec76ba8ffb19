"""The jobs that are timed, and their inputs: the very same examples for evenstep and for its peers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evenstep.bases.fast.probing import stack_of
from evenstep.bases.next_token import targets_of
from evenstep.config import Config
from evenstep.engine.data.examples import Examples
from evenstep.engine.data.global_batches import shuffled
from evenstep.engine.data.sources import make_source
from evenstep.engine.data.splits import Split, encode, load_rows
from evenstep.engine.model.building import make_task
from evenstep.lib.extensions import Conditions

WARM_UP = 2  # steps; the optimizer's state is made in the first, and memory peaks only after it
BATCHES_SORTED = 50  # at once, by Trainer's group_by_length on a long run


@dataclass
class Workload:
    file: str
    flags: dict[str, Any]
    steps: int = 0
    """Timed steps, after the warm-up. 0 is an evaluation, of the first `rows` rows."""

    rows: int | None = None

    @property
    def words(self) -> list[str]:
        return [word for name, value in self.flags.items() for word in (f"--{name}", str(value))]


BERT = {"task": "text-classification", "model": "distilbert/distilbert-base-uncased"}
GPT2 = {"task": "causal-lm", "model": "distilbert/distilgpt2", "max_length": 256}
SMOL = {"task": "chat", "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_length": 512, "lora": True}
WORKLOADS = {
    "sst2": Workload("sst2/train_67349.tsv", BERT | {"batch_size": 32}, 25),
    "wikitext": Workload("wikitext2/test.txt", GPT2, 20),
    "lora": Workload("self_instruct/seed_tasks.jsonl", SMOL, 8),
    "sst2-eval": Workload("sst2/dev.tsv", BERT | {"model": f"{BERT['model']}-finetuned-sst-2-english"}),
    "wikitext-eval": Workload("wikitext2/test.txt", GPT2, rows=200),
}


def choose_examples(split: Split, size: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Those to warm up on, and batches from all over what group_by_length would sort on a long run."""
    examples = split.examples
    # Rows that are one example each, so that all contenders take the same steps.
    usable = np.flatnonzero((np.bincount(examples.rows)[examples.rows] == 1) & (examples.targets > 0))
    warm_up, rest = np.split(usable[shuffled(len(usable), 0)], [WARM_UP * size])
    count = min(len(rest) // size, -(-steps // BATCHES_SORTED) * BATCHES_SORTED)
    groups = np.split(rest[: count * size], range(BATCHES_SORTED * size, count * size, BATCHES_SORTED * size))
    batches = np.concatenate([group[np.argsort(-examples.lengths[group])] for group in groups]).reshape(
        -1, size
    )
    steps = min(steps, count)
    return warm_up, batches[((np.arange(steps) + 0.5) * count / steps).astype(int)].flatten()


def write_inputs(workload: Workload, data: Path, folder: Path, scale: int) -> dict[str, Any]:
    """rows.jsonl for evenstep, and job.json, already encoded, for with_trainer.py."""
    config = Config(train_data=str(data / workload.file), **workload.flags)
    task = make_task(config)
    rows = load_rows(task, config, make_source(task, config, "train"))
    task.state = task.survey(rows.rows) if workload.steps else {}
    split = encode(task, config, rows.take(np.arange(workload.rows or len(rows.rows))), "train")
    if workload.steps:
        warm_up, grouped = choose_examples(split, config.batch_size, workload.steps * scale)
        timed = grouped[shuffled(len(grouped), 1)]
        in_order = np.concatenate([warm_up, timed])
        # Written so that evenstep's own shuffle restores this order.
        written = split.examples.rows[in_order[np.argsort(shuffled(len(in_order), config.seed, 0))]]
    else:
        warm_up, timed, written = np.arange(0), np.arange(len(split.examples)), np.arange(len(split.rows))
        grouped = np.argsort(-split.examples.lengths)

    with (folder / "rows.jsonl").open("w") as file:
        for row in (split.rows[number] for number in written):
            if "messages" in row:
                row = {"messages": [*row["messages"], {"role": "assistant", "content": row["label"]}]}
            print(json.dumps({key: value for key, value in row.items() if key[0] != "_"}), file=file)
    orders = {"warm_up": warm_up, "timed": timed, "grouped": grouped}
    encoded = {
        name: list(map(for_trainer, split.examples.take(order).data)) for name, order in orders.items()
    }
    (folder / "job.json").write_text(json.dumps(config.flat() | encoded))

    examples = split.examples.take(timed)
    passes = 2 if not workload.steps else 4 if config.lora else 6  # frozen weights need no gradient
    return {"tokens": examples.lengths.sum().item(), "flops": passes * multiplications(task, examples)}


def for_trainer(data: dict[str, Any]) -> dict[str, Any]:
    ids = data["input_ids"]
    labels = data.get("label", [id if target else -100 for id, target in zip(ids, targets_of(data))])
    return {"input_ids": ids, "labels": labels}


def multiplications(task: Any, examples: Examples) -> int:
    """Of a forward pass that computes only what the loss needs. Attention is left out."""
    model: Any = task.build_model().eval()
    paths = task.speed_up(model, Conditions(True, lambda: examples.data[0]))
    in_layers = sum(
        w.numel() for name, w in model.named_parameters() if w.ndim == 2 and re.search(r"\.\d+\.", name)
    )
    if task.may_skip_tokens:
        at_targets = sum(
            stack_of(model).get_parameter(f"{n}.weight").numel() for n in paths.first_token_linears
        )
        in_layers -= at_targets
    else:
        at_targets = model.get_output_embeddings().weight.numel()
    return in_layers * int(examples.lengths.sum()) + at_targets * int(examples.targets.sum())
