"""Which of a table's first rows names its columns, if any."""

import re
from collections import Counter
from itertools import pairwise

from evenstep.lib.errors import UserError
from evenstep.lib.readers.fields import plain
from evenstep.lib.readers.values import is_number

MAX_TITLE_ROWS = 20

NumberedRow = tuple[int, list[str]]


def usual_width(rows: list[NumberedRow]) -> int:
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return widths.most_common(1)[0][0] if widths else 1


def find_header(file: str, rows: list[NumberedRow], known: set[str], flag: bool | None) -> NumberedRow | None:
    """The header among `rows`, which aren't blank. The rows above it are titles."""
    if flag is False or not rows:
        return None
    cells = [row for _, row in rows]
    full = _full_rows(cells, usual_width(rows))
    first = full[0]
    names = [_known_names(row, cells, known) for row in cells[:MAX_TITLE_ROWS]]
    # A title with a comma in it is as wide as a table of two columns, but none of its cells is a class.
    may_be_title = not _recurs(cells[first], cells[first + 1 :])
    best = max(range(len(names)), key=lambda index: (names[index], index in full))
    if names[best] > 1 and (best <= first or may_be_title):
        return rows[best]
    verdict = flag or _is_header(cells[first], cells[first + 1 :])
    if names[first]:
        # `text,4` may be a row, or name a column of scores.
        verdict = None if verdict is False else True
    gaps = [b[0] > a[0] + 1 and not re.search("[\r\n]", "".join(a[1])) for a, b in pairwise(rows)]
    for index in full[1:3] if may_be_title and not names[first] else []:
        is_set_apart = gaps[index - 1] and not all(gaps)
        if (names[index] or is_set_apart) and _is_header(cells[index], cells[index + 1 :]):
            return rows[index]
    if verdict is None:
        raise UserError(
            f"{file}, line {rows[first][0]}: can't tell whether `{', '.join(cells[first])[:80]}` names the "
            "columns or is a row. Set --header true or --header false."
        )
    return rows[first] if verdict else None


def _full_rows(rows: list[list[str]], width: int) -> list[int]:
    """Those of the first rows that aren't plainly titles, which fill one cell or are narrow."""
    filled = Counter(sum(map(bool, row)) for row in rows).most_common(1)[0][0]
    top = {index: row for index, row in enumerate(rows[:MAX_TITLE_ROWS]) if len(row) >= min(width, filled)}
    return [index for index, row in top.items() if sum(map(bool, row)) >= min(2, filled)] or [0]


def _known_names(row: list[str], rows: list[list[str]], known: set[str]) -> int:
    count = len(known.intersection(map(plain, row)))
    # `question` may be a label, and `text` may be a text.
    return 0 if count == 1 and _recurs(row, rows) and _is_header(row, rows) is False else count


def _columns(row: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Each cell of `row` with the values below it. Copies don't count: joined files repeat their header."""
    others = [other for other in below if other != row]
    columns = [[other[i] for other in others if i < len(other) and other[i]] for i in range(len(row))]
    return [(cell, values) for cell, values in zip(row, columns) if cell and values]


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    return any(cell in values for cell, values in _columns(row, below))


def _is_header(row: list[str], below: list[list[str]]) -> bool | None:
    columns = _columns(row, below)
    numeric = [cell for cell, values in columns if sum(map(is_number, values)) >= 0.75 * len(values)]
    filled = [cell for cell in row if cell]
    # pandas numbers the columns that have no names.
    if len(filled) > 1 and filled == [str(n) for n in range(len(filled))] and len(numeric) < len(columns):
        return True
    if _recurs(row, below):
        return None if numeric and not any(map(is_number, numeric)) else False
    is_sentence = any(len(cell.split()) > 5 and not cell.endswith(("?", ":", ")")) for cell in row)
    if numeric:
        if all(map(is_number, numeric)):
            return False
        return None if is_sentence or any(map(is_number, numeric)) else True
    if is_sentence or any(cell.endswith((".", "!")) and " " in cell for cell in row):
        return False
    # A class that no other row has is a name, provided that the other classes all recur.
    has_classes = any(min(Counter(values).values()) >= 2 and len(values) >= 5 for _, values in columns)
    is_brief = all(len(cell.split()) <= 2 and not cell[:1].isdigit() for cell in row)
    has_texts = any(sum(len(v.split()) > 2 for v in values) >= 0.3 * len(values) for _, values in columns)
    return True if has_classes and is_brief and has_texts else None
