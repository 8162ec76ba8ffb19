"""Direct preference optimization: raise a chosen answer over a rejected one, against a frozen reference.

accelerate launch train.py --config recipes/dpo.yaml [--lora]

A row has `prompt`, `chosen` and `rejected`, as texts or as messages. It is one example with one target.
"""

from dataclasses import dataclass
from os.path import commonprefix
from statistics import fmean
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn

from evenstep import Column, Example, Row, UserError, option
from evenstep.tasks import TextTask, pad

ANSWERS = ("chosen", "rejected")
AS_MESSAGES = [Column(key, kind="messages") for key in ANSWERS]
IGNORED = -100


class DPO(TextTask):
    @dataclass
    class Options:
        beta: float = option(0.1, "The higher, the closer the model stays to its reference.", least=0)

    layouts = (
        (Column("prompt", ("prompt", "question"), flag="text_column"), *map(Column, ANSWERS)),
        (Column("prompt", kind="messages"), *AS_MESSAGES),
        (Column("prompt", ("prompt", "question"), optional=True), *AS_MESSAGES),
    )
    sample = "sample:preferences.jsonl"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    auto_class, pipeline_tag = "AutoModelForCausalLM", "text-generation"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        config.dropout = config.dropout or 0.0  # it would be noise between the model and its reference

    def input_of(self, row: Row) -> Any:
        return row["prompt"] if isinstance(row["chosen"], str) else self.conversation(row, "chosen")[:-1]

    def conversation(self, row: Row, key: str) -> list[dict]:
        """The answers of some data sets begin with the prompt's turns."""
        prompt = row.get("prompt") or []
        prompt = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return prompt + row[key] if row[key][0]["role"] == "assistant" else row[key]

    def tokens(self, row: Row, key: str) -> tuple[list[int], list[int]]:
        """Those of the prompt, and those of the prompt with this answer."""
        if isinstance(answer := row[key], str):
            whole = row["prompt"] + answer.removesuffix(end := self.tokenizer.eos_token) + end
            return self.tokenizer([row["prompt"], whole], verbose=False)["input_ids"]
        if not self.tokenizer.chat_template:
            raise UserError(f"{self.source} has no chat template. Give the rows as texts, or change --model.")
        turns, render = self.conversation(row, key), self.tokenizer.apply_chat_template
        try:
            return render(turns[:-1], add_generation_prompt=True)["input_ids"], render(turns)["input_ids"]
        except (TemplateError, ValueError) as error:
            where = f"{row['_file']}, row {row['_line']}"
            raise UserError(f"{where}: the chat template refuses `{key}` ({error}). Change it.") from error

    def encode(self, row: Row) -> Example:
        (prompt, chosen), (_, rejected) = (self.tokens(row, key) for key in ANSWERS)
        start = len(commonprefix([prompt, chosen, rejected]))  # its last token may merge with an answer
        pair = [ids[: self.max_length] for ids in (chosen, rejected)]
        longest, truncated = max(map(len, pair)), pair != [chosen, rejected]
        return Example({"pair": pair, "start": start}, 2 * longest, int(start < longest), truncated)

    def collate(self, examples: list[dict], length: int | None) -> dict[str, Any]:
        texts, length = [(ids, e["start"]) for e in examples for ids in e["pair"]], length and length // 2
        labels = [[t if at >= start else IGNORED for at, t in enumerate(ids)] for ids, start in texts]
        batch = self.collate_tokens([{"input_ids": ids} for ids, _ in texts], length)
        return batch | {"labels": pad(labels, IGNORED, length)[:, 1:]}

    def build_companion(self, model: nn.Module) -> nn.Module:
        return self.starting_model(model)  # with --lora, the same weights without their adapters

    def forward(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        """Each pair's margin: the chosen answer's reward, less the rejected one's."""
        with torch.no_grad():
            reference = log_probabilities(batch["companion"](**batch["inputs"]).logits, batch["labels"])
        own = log_probabilities(self.logits(model, batch), batch["labels"])
        rewards = self.options.beta * (own - reference).sum(dim=1).view(-1, 2)
        return rewards[:, 0] - rewards[:, 1]

    def loss(self, margin: Tensor, batch: dict[str, Any]) -> Tensor:
        return nn.functional.softplus(-margin)  # the same as -logsigmoid(margin)

    def measure(self, lines: list[dict[str, Any]], loss: float) -> dict[str, float]:
        margins = [line["prediction"] for line in lines]
        return {"reward_accuracy": fmean(margin > 0 for margin in margins), "reward_margin": fmean(margins)}

    def show(self, data: dict) -> str:
        start, pair = data["start"], data["pair"]
        return " over ".join(self.mark_targets(ids, [at >= start for at in range(len(ids))]) for ids in pair)


def log_probabilities(logits: Tensor, labels: Tensor) -> Tensor:
    """Of each token of an answer, and 0 elsewhere."""
    logits = logits[:, :-1].float().flatten(0, 1)
    return -nn.functional.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)
