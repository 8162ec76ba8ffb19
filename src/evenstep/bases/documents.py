"""A language model's text as tokens: one document, or the whole corpus in blocks.

A long text is tokenized in parts, since a tokenizer takes 160 bytes for each character.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Any

from evenstep.bases.text import TextTask
from evenstep.lib.readers import Line, Row

PART = 200_000  # characters
MARGIN = 2000


def document_tokens(task: TextTask, text: str) -> list[int]:
    """With the tokenizer's opening tokens and one end token, unless the text already has them."""
    if len(text) <= PART:
        ids = task.tokens_of(text)["input_ids"]
    else:
        ids = list(chain(opening(task.tokenizer), *tokens_in_parts(task.tokenizer, [text])))
    ids, end = ids[task.without_repeats(ids)], task.end_token()
    return ids if ids[-1:] == [end] or text.rstrip().endswith(task.tokenizer.eos_token) else [*ids, end]


def tokenize_documents_ahead(task: TextTask, rows: list[Row]) -> None:
    task.tokenize_ahead([row["text"] for row in rows if "text" in row and len(row["text"]) <= PART])


def blocks_of(task: TextTask, rows: Iterable[Row], size: int) -> Iterator[Row]:
    """The last block is shorter, and is kept if it has a target."""
    tokens: list[int] = []
    for part in corpus_tokens(task, rows):
        tokens += part
        whole = len(tokens) - len(tokens) % size
        yield from ({"input_ids": tokens[start : start + size]} for start in range(0, whole, size))
        tokens = tokens[whole:]
    if len(tokens) > 1:
        yield {"input_ids": tokens}


def corpus_tokens(task: TextTask, rows: Iterable[Row]) -> Iterator[list[int]]:
    """Of all documents, a part at a time. The lines of a text file are one document."""
    for file, group in groupby(rows, lambda row: isinstance(row["text"], Line) and row["_file"]):
        while not file and (chunk := list(islice(group, 1000))):
            tokenize_documents_ahead(task, chunk)
            yield from (document_tokens(task, row["text"]) for row in chunk)
        if file:
            yield from file_tokens(task, group)


def file_tokens(task: TextTask, lines: Iterator[Row]) -> Iterator[list[int]]:
    """Special tokens go only at the file's start and end, which a block of a stream may not include."""
    first = last = next(lines)
    if first["_line"] == 1:
        yield opening(task.tokenizer)
    yield from tokens_in_parts(task.tokenizer, ((last := row)["text"] for row in chain([first], lines)))
    if not last["text"]:
        yield [task.end_token()]


def opening(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    marked, plain = (tokenizer("a", add_special_tokens=added)["input_ids"] for added in (True, False))
    return marked[: marked.index(plain[0])]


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
