"""What a score counts: the words of any script, and the entities of any tag scheme."""

from collections.abc import Collection, Iterable
from itertools import islice

import regex

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
"""A character of a script that has no spaces: Chinese, Japanese, and Thai and its neighbours."""

WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|(?:(?!{UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+")
"""Letters and digits with their marks. Where there are no spaces, each character is a word."""

_PLACES = dict(zip("BIESMLU", "BIESIES"))
_SCHEMES = (
    regex.compile(r"(?P<place>[BIESMLU])[-_](?P<type>.+)", regex.IGNORECASE),
    regex.compile(r"(?P<type>.+)-(?P<place>[BIESMLU])"),
)


def bleu_tokenizer(references: Iterable[str]) -> str:
    """sacrebleu's default splits at spaces, so a Chinese sentence would be one word."""
    words = WORD.findall(" ".join(islice(references, 1000)))
    unspaced = "".join(filter(regex.compile(UNSPACED).match, words))
    if 2 * len(unspaced) <= len(words):
        return "13a"
    return "zh" if len(regex.findall(r"\p{Han}", unspaced)) > 0.95 * len(unspaced) else "char"


def has_scheme(tags: Collection[str]) -> bool:
    """Whether tags say where an entity begins and ends, as B-LOC does and NN or 2 doesn't."""
    is_untyped = "O" in tags and set(tags) <= {"O", *_PLACES}
    return is_untyped or any(scheme.fullmatch(tag) for tag in tags for scheme in _SCHEMES)


def in_bioes(tag: str) -> str:
    """As seqeval reads it, from BILOU, BMES, B_LOC or LOC-B. Any other tag is an entity of one word."""
    if found := _SCHEMES[0].fullmatch(tag) or _SCHEMES[1].fullmatch(tag):
        return f"{_PLACES[found['place'].upper()]}-{found['type']}"
    return "O" if tag in ("O", "o") else _PLACES.get(tag, f"S-{tag}")
