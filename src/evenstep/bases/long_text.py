"""Tokenizing a text of any length in little memory. A tokenizer takes 160 bytes for each character."""

from collections.abc import Iterable, Iterator
from typing import Any

PART = 200_000  # characters
MARGIN = 2000


def tokens_in_parts(tokenizer: Any, texts: Iterable[str]) -> Iterator[list[int]]:
    """The tokens of the joined texts, without special ones.

    Each part is tokenized with a margin on both sides, so that its edges get the whole text's tokens.
    """
    text, start = "", 0
    for more in texts:
        text += more
        while tokenizer.is_fast and len(text) > start + PART + MARGIN:  # only a fast one tells its offsets
            yield tokens_between(tokenizer, text, start, start + PART)
            text, start = text[start + PART - MARGIN :], MARGIN
    yield tokens_between(tokenizer, text, start, len(text) + 1)


def tokens_between(tokenizer: Any, text: str, start: int, end: int) -> list[int]:
    """The tokens that begin between these two characters."""
    is_whole = start == 0 and end > len(text)
    tokens = tokenizer(
        text[: end + MARGIN], add_special_tokens=False, return_offsets_mapping=not is_whole, verbose=False
    )
    if is_whole:
        return tokens["input_ids"]
    return [
        token for token, (at, _) in zip(tokens["input_ids"], tokens["offset_mapping"]) if start <= at < end
    ]
