"""Next-token prediction on the positions marked as targets: what causal-lm and chat share."""

import math

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from evenstep.errors import UserError
from evenstep.fast.lm_head import head_is_plain, token_losses
from evenstep.tasks.base import Batch, Conditions, Data, Line, pad
from evenstep.tasks.pretrained import without_adapters
from evenstep.tasks.text import IGNORED, TextTask, position_losses


class NextToken(TextTask):
    """An example has `input_ids`, and `is_target` unless every token but the first is one."""

    auto_class = "AutoModelForCausalLM"
    lora_task_type = "CAUSAL_LM"
    causal = True
    chunks_head = False

    def build_model(self) -> nn.Module:
        config = self.model_config
        # transformers builds a "causal" BERT all the same, whose tokens can see their own targets.
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        ):
            raise UserError(
                f"{self.source} is not a causal language model. Choose another --model or --task."
            )
        return super().build_model()

    def end_token(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise UserError(
                f"The tokenizer of {self.source} has no end token. Choose a language model as --model."
            )
        return self.tokenizer.eos_token_id

    def speed_up(self, model: nn.Module, conditions: Conditions) -> None:
        super().speed_up(model, conditions)
        self.chunks_head = head_is_plain(without_adapters(model))

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch = self.collate_tokens(examples, length)
        is_target = pad([targets_of(example) for example in examples], 0, length).bool()
        # Position i predicts token i + 1. Masked by position, since the pad token may be the end token.
        labels = batch["inputs"]["input_ids"].masked_fill(~is_target, IGNORED)
        batch["labels"] = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        if self.chunks_head:
            batch["predicting"] = torch.nonzero(batch["labels"].flatten() != IGNORED)[:, 0]
        return batch

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """The loss at each position."""
        labels, inner = batch["labels"], without_adapters(model)
        if not self.chunks_head:
            return position_losses(self.logits(inner, batch), labels)
        hidden, where = (
            self.run(inner.base_model, batch, use_cache=False).last_hidden_state,
            batch["predicting"],
        )
        losses = token_losses(
            hidden.flatten(0, 1).index_select(0, where),
            inner.get_output_embeddings(),
            labels.flatten()[where],
        )
        return losses.new_zeros(labels.numel()).index_copy(0, where, losses).view_as(labels)

    def loss(self, output: Tensor, batch: Batch) -> Tensor:
        return output.sum(dim=1)

    def measure(self, lines: list[Line], loss: float) -> dict[str, float]:
        return {"perplexity": perplexity(loss)} | super().measure(lines, loss)

    def show(self, data: Data) -> str:
        return self.mark_targets(data["input_ids"], targets_of(data))


def targets_of(example: Data) -> list[bool]:
    return example.get("is_target") or [False] + [True] * (len(example["input_ids"]) - 1)


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
