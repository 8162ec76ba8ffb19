"""Which of a table's first rows names its columns, if any."""

from collections import Counter

from evenstep.data.fields import plain
from evenstep.data.values import is_number
from evenstep.errors import UserError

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
    filled = Counter(sum(map(bool, row)) for row in cells).most_common(1)[0][0]
    width = usual_width(rows)
    # A title fills one cell, or has another width than the table.
    full = [
        index
        for index, row in enumerate(cells[:MAX_TITLE_ROWS])
        if sum(map(bool, row)) >= min(2, filled) and (len(row) >= width or not any(cells[-1][len(row) :]))
    ]
    first = full[0] if full else 0
    named = {index: _known_names(cells, index, known) for index in range(min(len(rows), MAX_TITLE_ROWS))}
    best = max(named, key=lambda index: (named[index], index in full))
    if named[best] >= 2 or (named[best] and best == first):
        return rows[best]
    for index in full[1:3]:
        # A title with a comma in it is as wide as a table of two columns.
        is_set_apart = (
            rows[index][0] > rows[index - 1][0] + 1 and rows[-1][0] - rows[0][0] < 2 * len(rows) - 2
        )
        if (named[index] or is_set_apart) and _is_header(cells[index], cells[index + 1 :]):
            if _is_header(cells[first], cells[index + 1 :]) is not False:
                return rows[index]
    verdict = flag or _is_header(cells[first], cells[first + 1 :])
    if verdict is None:
        raise UserError(
            f"{file}, line {rows[first][0]}: can't tell whether `{', '.join(cells[first])[:80]}` names the "
            "columns or is a row. Set --header true or --header false."
        )
    return rows[first] if verdict else None


def _known_names(rows: list[list[str]], index: int, known: set[str]) -> int:
    row = rows[index]
    count = len(known.intersection(map(plain, row)))
    if count != 1:
        return count
    # `question` may be a label, and `text` may be a text.
    others = [other for other in rows if other != row]
    return 0 if _is_header(row, others) is False and _recurs(row, others) else 1


def _columns(row: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    """Each cell of `row` with the values below it. Joined files repeat their header, so copies don't count."""
    others = [other for other in below if other != row]
    return [
        (cell, values)
        for index, cell in enumerate(row)
        if cell and (values := [other[index] for other in others if index < len(other) and other[index]])
    ]


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    return any(cell in values for cell, values in _columns(row, below))


def _is_header(row: list[str], below: list[list[str]]) -> bool | None:
    columns = _columns(row, below)
    numeric = [cell for cell, values in columns if sum(map(is_number, values)) >= 0.9 * len(values)]
    filled = [cell for cell in row if cell]
    # pandas numbers the columns that have no names.
    if len(filled) > 1 and filled == [str(n) for n in range(len(filled))] and len(numeric) < len(columns):
        return True
    if _recurs(row, below):
        return False
    is_sentence = any(len(cell.split()) > 5 and not cell.endswith(("?", ":", ")")) for cell in row)
    if numeric:
        if all(map(is_number, numeric)):
            return False
        return None if is_sentence or any(map(is_number, numeric)) else True
    if is_sentence or any(cell.endswith((".", "!")) and " " in cell for cell in row):
        return False
    # A class that no other row has is a name, provided that the other classes all recur.
    has_classes = any(min(Counter(values).values()) >= 2 and len(values) >= 5 for _, values in columns)
    is_brief = all(len(cell.split()) <= 2 for cell in row)
    texts_are_longer = any(
        sum(len(v.split()) > 2 for v in values) >= 0.3 * len(values) for _, values in columns
    )
    return True if has_classes and is_brief and texts_are_longer else None
