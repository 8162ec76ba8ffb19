"""Next-token prediction: its labels and its loss.

An example has `input_ids`, and `is_target` unless every token but the first is a target.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from evenstep.bases.fast.lm_head import LossWithoutLogits
from evenstep.bases.fast.probing import probe_inputs
from evenstep.lib.model_files import only_errors_logged
from evenstep.lib.probing import computing_in_float32, left_as_found
from evenstep.lib.tensors import IGNORED, pad
from evenstep.task import Batch, Data


def next_token_labels(batch: Batch, examples: list[Data], length: int | None) -> Tensor:
    """Position i predicts token i + 1. Masked by position, since the pad token may be the end token."""
    is_target = pad([targets_of(example) for example in examples], 0, length).bool()
    labels = batch["inputs"]["input_ids"].masked_fill(~is_target, IGNORED)
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def targets_of(example: Data) -> list[bool]:
    return example.get("is_target") or [False] + [True] * (len(example["input_ids"]) - 1)


def summed_cross_entropy(logits: Tensor | LossWithoutLogits, labels: Tensor, smoothing: float = 0) -> Tensor:
    """Each example's, summed over its targets. A position whose label is IGNORED adds 0."""
    if isinstance(logits, LossWithoutLogits):  # the chunked head has computed it already
        return logits.loss_for(labels, smoothing)
    logits = logits.float().flatten(0, 1)
    losses = functional.cross_entropy(logits, labels.flatten(), reduction="none", label_smoothing=smoothing)
    return losses.view_as(labels).sum(dim=1)


def are_logits_for(output: object, labels: Tensor) -> bool:
    is_whole = isinstance(output, Tensor) and output.shape[:-1] == labels.shape
    return is_whole or isinstance(output, LossWithoutLogits)


def sees_later_tokens(model: nn.Module) -> bool:
    """Whether a change to the last tokens moves the logits of the first ones."""
    ids = probe_inputs(model)[0]["input_ids"][:1]
    logits = []
    for tokens in (ids, torch.cat([ids[:, :4], ids[:, 4:] + 1], dim=1)):
        with left_as_found(model), computing_in_float32(model.eval()), only_errors_logged():
            logits.append(model(input_ids=tokens, attention_mask=torch.ones_like(ids)).logits[:, :4])
    return bool((logits[0] - logits[1]).abs().max() > 2e-5 * logits[0].abs().max())


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
