"""The columns that a task wants, and how they are found among those of a file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.fields import Field, field_at, plain
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.values import ClassName

logger = logging.getLogger(__name__)

Kind = Literal["text", "label", "words", "tags", "messages", "tools", "image", "raw"]


@dataclass(frozen=True)
class Column:
    key: str
    """Its key in the row."""

    names: tuple[str, ...] = ()
    """What files obviously call it; dotted paths are allowed. Unset: the key."""

    kind: Kind = "text"
    """A label is a number, a string or a list of those. A raw value is left as the file has it."""

    flag: str | None = None
    """The field of the config that overrides `names`, such as "text_column"."""

    optional: bool = False
    is_label: bool = False
    """Whether it may be missing from a file that is only predicted."""

    sparse: bool = False
    """An optional key that only some rows have. It is looked for in JSON even if the first rows lack it."""

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise UserError(
                f"The column `{self.key}` has the kind {self.kind!r}, but the kinds are "
                f"{listing(get_args(Kind))}. For a number, use `label`."
            )

    @property
    def obvious_names(self) -> set[str]:
        return {plain(name) for name in self.names or (self.key,)}


Layout = tuple[Column, ...]
Choice = dict[Column, list[Field]]
"""Where each column is in a file. Only a label can come from several fields."""


def known_names(layouts: Sequence[Layout], source: Source) -> set[str]:
    """The names that mark a table's row as its header."""
    names = {name for layout in layouts for column in layout for name in column.obvious_names}
    for value in source.chosen.values():
        names |= {plain(name) for name in (value, *value.split(",")) if not name.strip().isdecimal()}
    return names


def choose_columns(
    file: str, fields: list[Field], sample: list[Any], layouts: Sequence[Layout], source: Source
) -> Choice:
    """Flags come first, then obvious names, then the only column left that could be meant."""
    flagged = _flagged(file, fields, sample, layouts, source)
    usable = [layout for layout in layouts if flagged.keys() <= {column.flag for column in layout}]
    if not usable:
        raise UserError(f"{listing('--' + flag for flag in flagged)} can't be used together for this task.")
    # A column that the training file has beside its label is never the label.
    spare = set(map(plain, source.trained_on.get("spare", ())))
    layout = min(usable, key=lambda layout: _shortfall(layout, _by_name(layout, fields, flagged, spare)))
    choice = _by_name(layout, fields, flagged, spare)
    for column, found in choice.items():
        if len(found) > 1 and column.flag not in flagged:
            raise _undecided(file, column, found, fields)
    missing = [column for column in layout if column not in choice and not column.optional]
    for column in sorted(missing, key=lambda column: column.is_label):
        candidates = _candidates(column, fields, choice, missing)
        candidates = [field for field in candidates if not (column.is_label and plain(field.name) in spare)]
        trained = [field for field in candidates if field.name in source.trained_on.get("labels", ())]
        candidates = trained if column.is_label and len(trained) == 1 else candidates
        if column.is_label and source.needs_labels and source.trained_on and not candidates:
            raise UserError(
                f"{file} has no {column.key} column, as {listing(source.trained_on['labels'])} is in the "
                f"training data. {_columns_are(fields)} To predict its labels, leave it out here, and give "
                "it to eval.py after training."
            )
        if column.is_label and not source.needs_labels:
            if column.kind == "label":
                candidates = [field for field in candidates if _has_trained_labels(field, source)]
            if len(candidates) != 1:
                _say_how_to_score(file, column, _unused(fields, choice))
                continue
        if len(candidates) != 1:
            raise _undecided(file, column, candidates, fields)
        choice[column] = candidates
    for column in layout:
        if column.sparse and column not in choice and isinstance(sample[0], dict):
            choice[column] = [Field(column.key, (column.key,), [])]
    return {column: choice[column] for column in layout if column in choice}


def _has_trained_labels(field: Field, source: Source) -> bool:
    """Whether a column with no obvious name may be taken for the label of a file that need not have one."""
    if field.name.isdecimal():  # a table without a header
        return not source.classes or field.holds(source.classes)
    if field.name in source.trained_on.get("labels", ()):
        return True
    if field.is_numeric and source.trained_on and not isinstance(field.values[0], ClassName):
        return False  # any column may hold small numbers, such as a priority
    return field.holds(source.classes) if source.classes else field.looks_like_labels


def _flagged(
    file: str, fields: list[Field], sample: list[Any], layouts: Sequence[Layout], source: Source
) -> dict[str, list[Field]]:
    columns = {column.flag: column for layout in layouts for column in layout}
    flagged: dict[str, list[Field]] = {}
    for flag, value in source.chosen.items():
        if flag not in columns:
            continue
        found = {value: _look_up(value, fields, sample)}
        if not found[value] and columns[flag].kind == "label":
            found = {name: _look_up(name, fields, sample) for name in value.split(",")}
        if flag in source.hints and not all(found.values()):
            continue
        for name, matches in found.items():
            if not matches:
                raise UserError(f"{file} has no column `{name}` (--{flag}). {_columns_are(fields)}")
            if len(matches) > 1:
                raise UserError(
                    f"{file} has {len(matches)} columns `{name}`. Give --{flag} a position from 0."
                )
        flagged[flag] = [matches[0] for matches in found.values()]
    return flagged


def _look_up(name: str, fields: list[Field], sample: list[Any]) -> list[Field]:
    found = [f for f in fields if f.name == name] or [f for f in fields if plain(f.name) == plain(name)]
    if found:
        return found
    if name.strip().isdecimal():
        return [field for field in fields if len(field.path) == 1][int(name) : int(name) + 1]
    path = tuple(int(key) if key.isdecimal() else key for key in name.strip().split("."))
    nested = field_at(sample, path, name)
    return [nested] if nested.values and isinstance(sample[0], dict) else []


def _by_name(layout: Layout, fields: list[Field], flagged: dict[str, list[Field]], spare: set[str]) -> Choice:
    choice = {column: flagged[column.flag] for column in layout if column.flag in flagged}
    for column in layout:
        if column not in choice:
            names = column.obvious_names - spare if column.is_label else column.obvious_names
            found = [field for field in _unused(fields, choice) if plain(field.name) in names]
            if column.kind not in ("image", "raw", "tools"):
                found = [field for field in found if not any(isinstance(v, dict) for v in field.values[:1])]
            if found:
                choice[column] = [field for field in found if plain(field.name) == column.key] or found
    return choice


def _shortfall(layout: Layout, choice: Choice) -> tuple[int, ...]:
    """Lower is a better fit."""
    missing = [column for column in layout if column not in choice and not column.optional]
    inputs = [column for column in missing if not column.is_label]
    beyond_flags = sum(column.flag is None for column in inputs)
    needed = {column: found[0] for column, found in choice.items() if not column.optional}
    wrong_kind = sum(field.could_be("messages") != (c.kind == "messages") for c, field in needed.items())
    return beyond_flags, not needed, len(inputs) + wrong_kind, len(missing)


def _unused(fields: list[Field], choice: Choice) -> list[Field]:
    used = {field.path for found in choice.values() for field in found}
    return [field for field in fields if field.path not in used]


def _candidates(column: Column, fields: list[Field], choice: Choice, missing: list[Column]) -> list[Field]:
    found = [f for f in _unused(fields, choice) if not f.is_bookkeeping and f.could_be(column.kind)]
    # Line-aligned files and image folders call their second column `label`, whatever the task calls it.
    found = [field for field in found if (field.name == "label") == column.is_label] or found
    if not column.is_label and any(other.kind == "label" for other in missing):
        return [field for field in found if not field.looks_like_labels] or found
    return found


def _say_how_to_score(file: str, column: Column, unused: list[Field]) -> None:
    if column.flag and (spare := [field.name for field in unused if not field.is_bookkeeping]):
        logger.info(f"{file}: predictions only. To score by {listing(spare, 3)}, give --{column.flag}.")


def _undecided(file: str, column: Column, candidates: list[Field], fields: list[Field]) -> UserError:
    fix = f"Name it with --{column.flag}." if column.flag else f"Call it `{(*column.names, column.key)[0]}`."
    if candidates:
        names = listing(field.name for field in candidates)
        return UserError(f"{file}: {names} could each be the {column.key} column. {fix}")
    return UserError(f"{file} has no {column.key} column. {_columns_are(fields)} {fix}")


def _columns_are(fields: list[Field]) -> str:
    return f"Its columns are {listing((field.name for field in fields), most=40)}."
