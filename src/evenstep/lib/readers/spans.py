"""A running text as words, and entities that are given by their offsets in it as a tag for each word."""

from typing import Any

import regex

from evenstep.lib.metrics.units import WORD
from evenstep.lib.readers.values import BadValue, as_list, is_empty

_WORD_OR_SIGN = regex.compile(rf"{WORD.pattern}|\S")


class Words(list[str]):
    sentence: str
    """The text that they were split from."""


def split_words(sentence: str, spans: Any = ()) -> tuple[Words, list[str]]:
    """The words and their IOB2 tags. A word is also split where a span begins or ends inside it."""
    words, tags, done = Words(), [], 0
    words.sentence = sentence
    for start, end, kind in [*sorted(map(_span, as_list(spans or None) or ())), (len(sentence),) * 2 + ("",)]:
        if not done <= start <= end <= len(sentence):
            raise BadValue("its spans overlap, or reach past the end of the text; a word can have one tag")
        before, inside = (_WORD_OR_SIGN.findall(sentence, *part) for part in ((done, start), (start, end)))
        words += before + inside
        tags += ["O"] * len(before) + [f"{'I' if index else 'B'}-{kind}" for index in range(len(inside))]
        done = end
    return words, tags


def _span(span: Any) -> tuple[int, int, str]:
    match span:
        case [int(start), int(end), kind] | {"start": int(start), "end": int(end), "label": kind}:
            if not is_empty(kind):
                return start, end, str(kind).strip()
    raise BadValue(
        f"beside a running text, {str(span)[:60]} must be a span: [start, end, label], or an object with "
        "those keys. For tags, name a list of words with --text_column"
    )
