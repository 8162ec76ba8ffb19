"""Putting LoRA adapters on a transformers model, and merging them into it."""

import copy
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from evenstep.config import Config
from evenstep.lib.errors import UserError, listing
from evenstep.lib.layers import batch_norms
from evenstep.lib.model_files import explaining_failure
from evenstep.lib.storage import MODEL_NOTES, changed_names, model_checksums

TASK_TYPES = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
}
"""peft's names. It adapts any other model without one."""


def add_adapters(
    model: Any, config: Config, whole: list[str], revision: str | None, **settings: Any
) -> nn.Module:
    """The layers in `whole` are trained and saved whole. So is BatchNorm, whose statistics change."""
    import peft

    norms = set(batch_norms(model))
    whole = [*whole, *(name for name, part in model.named_modules() if part in norms)]
    if settings.get("task_type") == "TOKEN_CLS":  # peft saves this head whole, but would adapt it as well
        whole += [name for name in ("classifier", "score") if hasattr(model, name) and name not in whole]
    whole = [name for name in whole if not name.startswith(tuple(f"{outer}." for outer in whole))]
    lora = peft.LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=config.lora_target_modules or "all-linear",
        fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in model.modules()),
        modules_to_save=whole or None,
        **settings,
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # `merged` unties them
            return peft.get_peft_model(model, lora, revision=revision)
    except ValueError as error:
        raise UserError(f"LoRA can't adapt this model: {error} Set --lora_target_modules.") from error


def load_adapter(model: Any, source: str, *, is_trainable: bool) -> Any:
    import peft

    with explaining_failure(source):
        return peft.PeftModel.from_pretrained(model, source, is_trainable=is_trainable, torch_device="cpu")


def merged(model: Any) -> Any:
    model = model.to("cpu", torch.float32)  # 16 bits would round the adapters away
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    if any(uses[part.get_base_layer().weight] > 1 for part in model.modules() if hasattr(part, "lora_A")):
        untie(model, {weight for weight in uses if uses[weight] > 1})
    return model.merge_and_unload()


def untie(model: Any, shared: set[nn.Parameter]) -> None:
    """So that an adapter on the head isn't merged into the embedding too. A config unties all or none."""
    for part in model.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            if weight in shared:
                setattr(part, name, copy.deepcopy(weight))
    model.config.tie_word_embeddings = False


def without_adapters(model: Any) -> Any:
    """The transformers model inside a peft one. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def refuse_changed_base(base: str, before: dict[str, int] | None, source: str) -> None:
    if changed := before and changed_names(before, model_checksums(base, weights=True)):
        raise UserError(
            f"{base} has changed since the adapter was trained on it, in {listing(changed)}. Put the "
            f"original back or, if it is the same model, delete `base` in {source}/{MODEL_NOTES}."
        )
