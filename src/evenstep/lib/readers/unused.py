"""The columns of a chat file that aren't part of its conversations. The model might be meant to see them."""

import logging
from collections.abc import Iterator
from typing import Any

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.columns import Choice
from evenstep.lib.readers.fields import Field, plain
from evenstep.lib.readers.source import Source

logger = logging.getLogger(__name__)

WORDS_IN_PROSE = 6


def check_unused(file: str, fields: list[Field], choice: Choice, source: Source) -> None:
    """Ids and categories can't change an answer. A text can, unless it repeats one that is used."""
    used = [field for found in choice.values() for field in found]
    taken, ignored = {field.path[0] for field in used}, set(map(plain, source.ignore_columns))
    unused = [
        f for f in fields if len(f.path) == 1 and f.path[0] not in taken and plain(f.name) not in ignored
    ]
    unused = [field for field in unused if any(value not in ([], {}) for value in field.values)]
    said = [text for field in used for text in _texts_in(field.values) if " " in text]
    for field in unused if source.strict else ():
        leave = f"If the model needn't see it, add --ignore_columns {field.name}"
        if plain(field.name) == "label" and any(str(v).lower() in ("false", "0") for v in field.values):
            raise UserError(
                f"{file}: `{field.name}` marks some answers as bad, and every answer would be learned. "
                f"Remove those rows. {leave}"
            )
        if any(isinstance(value, dict) and value.keys() & {"role", "from"} for value in field.values):
            raise UserError(
                f"{file}: `{field.name}` holds an assistant's turn that isn't in the conversation. Put the "
                f"answer to learn at the end of the messages. {leave}"
            )
        prose = [text for text in _texts_in(field.values) if len(text.split(None, 9)) >= WORDS_IN_PROSE]
        new = [text for text in prose[:20] if not any(text in other or other in text for other in said)]
        if 2 * len(new) > len(prose[:20]) and not field.is_bookkeeping:
            raise UserError(
                f"{file}: `{field.name}` holds text that isn't in the conversation. If it is a question's "
                f"context, add --text_pair_column {field.name}. {leave}"
            )
    if unused:
        logger.warning(f"{file}: not used, so the model won't see them: {listing(f.name for f in unused)}.")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
