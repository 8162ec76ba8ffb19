"""The loss that the usual recipes, Trainer and evenstep report on 1, 2 and 3 processes, against the true one.

    python -m benchmarks.true_loss [--data FILE.jsonl] [--model NAME]

The true loss is the mean over all target tokens, computed one row at a time in one process.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

from tests.support.launch import ROOT, Group, evaluate

PER_DEVICE = 4


def load(name: str, texts: list[str]) -> tuple[Any, list[dict[str, list[int]]], Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    documents = [tokenizer(text)["input_ids"] + [tokenizer.eos_token_id] for text in texts]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return (
        model,
        [{"input_ids": ids, "labels": ids} for ids in documents],
        transformers.DataCollatorForSeq2Seq(tokenizer),
    )


@torch.no_grad()
def with_the_others(name: str, texts: list[str], result: Path) -> None:
    model, rows, collate = load(name, texts)
    arguments = transformers.TrainingArguments(
        result.parent,
        use_cpu=True,
        per_device_eval_batch_size=PER_DEVICE,
        prediction_loss_only=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collate).evaluate(rows)["eval_loss"]
    accelerator, own, gathered, repeated = Accelerator(cpu=True), [], [], []
    for batch in accelerator.prepare(DataLoader(rows, PER_DEVICE, collate_fn=collate)):  # type: ignore[arg-type]
        own.append(model(**batch).loss)
        gathered.append(accelerator.gather(own[-1].reshape(1)))
        repeated.append(accelerator.gather_for_metrics(own[-1].repeat(PER_DEVICE)))
    losses = {
        "Mean of the main process's batches": torch.stack(own).mean().item(),
        "Mean of gathered batch means": torch.cat(gathered).mean().item(),
        "`gather_for_metrics(loss.repeat(batch_size))`": torch.cat(repeated).mean().item(),
        "Trainer": trainer,
    }
    if accelerator.is_main_process:
        result.write_text(json.dumps(losses))


@torch.no_grad()
def main(data: Path, model: str) -> None:
    lines = [line for line in data.read_text().splitlines() if line.strip()]
    texts = [json.loads(line)["text"] for line in lines] if data.suffix == ".jsonl" else lines
    network, rows, _ = load(model, texts)
    documents = [torch.tensor([row["input_ids"]]) for row in rows]
    targets = [ids.numel() - 1 for ids in documents]
    true = sum(network(ids, labels=ids).loss.item() * count for ids, count in zip(documents, targets)) / sum(
        targets
    )

    table: dict[str, list[float]] = {}
    for processes in (1, 2, 3):
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder) / "losses.json"
            Group(with_the_others, model, texts, result, processes=processes).wait(1800).ok()
            ours = evaluate(
                folder, "--model", model, "--eval_data", data.absolute(), processes=processes, timeout=1800
            )
            for way, loss in (
                json.loads(result.read_text()) | {"evenstep": ours.ok().metrics["loss"]}
            ).items():
                table.setdefault(way, []).append(loss)
    print(f"{len(rows)} rows, {sum(targets):,} targets, true loss {true:.4f}\n")
    print("| Reported by | 1 process | 2 processes | 3 processes |\n|---|---|---|---|")
    for way, losses in table.items():
        print(f"| {way} | " + " | ".join(f"{loss:.4f}" for loss in losses) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=ROOT / "src/evenstep/samples/notes.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    main(**vars(parser.parse_args()))
