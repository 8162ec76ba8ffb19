"""Fitting a model to its tokenizer: a new one's vocabulary, and more rows for tokens that were added."""

import re
from collections.abc import Collection
from typing import Any

from evenstep.lib.errors import UserError
from evenstep.lib.model_files import only_errors_logged


def take_vocabulary(config: Any, tokenizer: Any, *, causal: bool) -> None:
    """For a model from scratch: the size of the vocabulary, and the special tokens."""
    text = config.get_text_config()
    before = {name: value for name, value in vars(text).items() if name.endswith("_token_id")}
    ids = {name: getattr(tokenizer, name) for name in before if hasattr(tokenizer, name)}
    for name in before.keys() - ids.keys():  # such as a decoder's first: it follows the one that it equalled
        alike = (ids[one] for one in before if one in ids and before[one] == before[name])
        ids[name] = None if before[name] is None else next(alike, tokenizer.eos_token_id)
    if causal and tokenizer.pad_token_id == tokenizer.eos_token_id:
        ids["pad_token_id"] = None  # the embedding would hold the end token's row at 0
    sizes = [name for name in vars(text) if re.fullmatch("(decoder_|src_|tgt_)?vocab_size", name)]
    text.update(ids | dict.fromkeys(["vocab_size", *sizes], len(tokenizer)))


def token_layers(model: Any, unless_among: Collection[str] = ()) -> list[str]:
    """The names of the embedding and, if it has weights of its own, the head.

    `unless_among` are the targets of LoRA, whose adapters reach every row of a matrix.
    """
    names = {part: name for name, part in model.named_modules()}
    both = list(filter(None, (model.get_output_embeddings(), model.get_input_embeddings())))
    layers = {part.weight: names[part] for part in both}
    for part in both:
        if any(f".{names[part]}".endswith(f".{target}") for target in unless_among):
            layers.pop(part.weight, None)
    return list(layers.values())


def grow_embedding(model: Any, size: int, *, for_lora: bool) -> None:
    # Flan-T5's config says that its head is tied, though it isn't. Resizing would overwrite that head.
    says_tied = getattr(model.config, "tie_word_embeddings", False)
    is_misstated = says_tied and len(token_layers(model)) > 1
    if is_misstated and for_lora:
        raise UserError(
            "LoRA can't train added tokens in this model, whose head is apart from the embedding though its "
            "config says otherwise. Train without --lora first."
        )
    model.config.tie_word_embeddings = says_tied and not is_misstated
    with only_errors_logged():
        model.resize_token_embeddings(size)
    model.config.tie_word_embeddings = says_tied
