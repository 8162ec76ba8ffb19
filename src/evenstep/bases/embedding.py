"""More rows in a model's embedding and its head, for tokens that were added to the tokenizer."""

from collections.abc import Collection
from typing import Any

from evenstep.lib.errors import UserError
from evenstep.lib.model_files import only_errors_logged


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
