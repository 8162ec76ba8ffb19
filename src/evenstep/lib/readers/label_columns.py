"""What a label column holds: decided once, from all its cells. An evaluation file is held to that."""

import logging
import re
import shlex
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers.label_cells import Cell, LabelColumn, as_flag, by_class_key, class_key
from evenstep.lib.readers.number_formats import COMMA, POINT, likeliest_marks, read_number, split_unit
from evenstep.lib.readers.source import Row, Source, locate_row
from evenstep.lib.readers.values import ClassName, NamedValues

logger = logging.getLogger(__name__)

AS_CLASSES = "--problem_type single_label_classification"
AS_NUMBERS = "--problem_type regression"
PLACEHOLDER = re.compile(r"#?n[/.]?a|<na>|nan|null|\\n|[-?.\u2013\u2014]+")
CODE = re.compile(r"[A-Za-z]+-?\d.*|0\d.*|\d+(\.\d+){2,}")  # such as V45.1, 008.45 or 1.2.3
GRADE = re.compile(r"\w|\d+[A-Za-z+]")  # such as X, 7a or 5+


@dataclass
class Tally:
    """The labels of one column."""

    counts: Counter[str] = field(default_factory=Counter)
    first_rows: dict[str, Row] = field(default_factory=dict)
    has_columns: bool = False
    has_lists: bool = False
    has_blanks: bool = False
    has_empty_lists: bool = False

    def add(self, cell: Cell, row: Row) -> None:
        parts = cell if isinstance(cell, list) else [cell]
        self.has_columns |= isinstance(cell, NamedValues)
        self.has_lists |= len(parts) > 1
        self.has_blanks |= "" in parts
        self.has_empty_lists |= not parts
        for part in parts:
            if part and not isinstance(part, ClassName):  # a data set has declared those
                self.counts[part] += 1
                if self.counts[part] == 1:
                    self.first_rows[part] = {"_file": row["_file"], "_line": row["_line"]}

    def refusal(self, label: str, cause_and_fix: str) -> UserError:
        return UserError(
            f"{locate_row(self.first_rows[label])}: the label {listing([label])} {cause_and_fix}"
        )

    @property
    def recurs(self) -> bool:
        """As classes do, and measurements don't."""
        return 2 * len(self.counts) <= self.counts.total()


def decide_column(tally: Tally, source: Source, trained: LabelColumn | None) -> LabelColumn:
    """`trained` is what the training file's column held, if this is an evaluation file."""
    labels, known = tally.counts, list(source.classes or (trained.classes if trained else ()))
    if are_flags(tally):
        return LabelColumn("flags", blank_is_none=set(map(as_flag, labels)) == {1})
    # Among joined labels a blank is the empty list, unless the training file spells that out.
    is_joined = bool(source.label_separator) and not tally.has_empty_lists and not tally.has_columns
    blank_is_none = is_joined and bool(labels) and (trained.blank_is_none if trained else tally.has_blanks)

    marks = likeliest_marks(labels)
    numbers = {label: value for label in labels if (value := read_number(label, marks)) is not None}
    are_whole = len(numbers) == len(labels) and all(type(value) is int for value in numbers.values())
    are_whole = are_whole and not any(split_unit(label)[1] for label in labels)
    are_like_trained = trained and trained.holds == "whole numbers" and len(numbers) == len(labels)
    # Whole numbers may be the numbers of known classes, but `4.0` may also be the name of one.
    has_names = not all(name.removeprefix("-").isdecimal() for name in known)
    are_named = has_names and by_class_key(labels).keys() <= by_class_key(known).keys()
    if source.problem_type == "regression" or (trained and trained.holds == "numbers"):
        holds = "numbers"
    elif (are_whole or are_like_trained) and not are_named:
        holds = "whole numbers"
    elif are_named or source.problem_type or (trained and known) or not are_quantities(tally, numbers):
        holds = "classes"
    else:
        holds = "numbers"
        refuse_unclear_numbers(tally, numbers, marks)

    if holds == "classes":
        known = known or commonest_spellings(tally, source)
        return LabelColumn("classes", known, blank_is_none=blank_is_none)
    refuse_other_numbers(tally, numbers, marks)
    if holds == "whole numbers" and not (known or trained):
        refuse_placeholders(tally, {str(value): label for label, value in numbers.items()})
    return LabelColumn("numbers" if holds == "numbers" else "whole numbers", [], marks, blank_is_none)


def are_flags(tally: Tally) -> bool:
    if tally.has_columns:
        return None not in map(as_flag, tally.counts)
    return tally.has_lists and set(map(class_key, tally.counts)) <= {"true", "false"}


def are_quantities(tally: Tally, numbers: dict[str, float]) -> bool:
    """A column with fractions holds numbers, unless it also has a code."""
    has_fractions = any(type(value) is float for value in numbers.values())
    others = tally.counts.keys() - numbers.keys()
    return has_fractions and not any(map(CODE.fullmatch, others)) and not joined_label(others, tally.counts)


def refuse_unclear_numbers(tally: Tally, numbers: dict[str, float], marks: str) -> None:
    """Fractions are a regression, but a list of class numbers or a code can look like a fraction."""
    pairs = {label: label.split(",") for label in numbers if "," in label and marks != POINT}
    firsts = {label.partition(",")[0] for label in numbers}
    could_be_lists = all(
        first != last and re.fullmatch(r"0|[1-9]\d*", last) for first, last in pairs.values()
    )
    listed = [label for label, (_, last) in pairs.items() if last in firsts]
    are_halves = all(last == "5" for _, last in pairs.values())
    if could_be_lists and 2 * len(listed) > len(pairs) and not are_halves:
        raise tally.refusal(
            listed[0], f"may be two class numbers or a fraction. Add --label_separator , or {AS_NUMBERS}."
        )
    spelled: dict[float, str] = {}
    for label in (label for label in numbers if tally.recurs and re.search(r"[.,]\d", label)):
        other = spelled.setdefault(numbers[label], label)
        if other != label and other.rstrip("0") == label.rstrip("0"):
            raise tally.refusal(
                label, f"and `{other}` may be two codes or one number. Add {AS_CLASSES} or {AS_NUMBERS}."
            )


def refuse_other_numbers(tally: Tally, numbers: dict[str, float], marks: str) -> None:
    if others := [label for label in tally.counts if label not in numbers]:
        label = others[0]
        raise tally.refusal(
            label,
            f"is not a number, and this is a regression. Correct it, leave it out with "
            f"--ignore_labels {shlex.quote(label[:60])}, or add {AS_CLASSES} if each label is a class.",
        )
    units = {unit: label for label in reversed(numbers) if (unit := split_unit(label)[1].removesuffix("s"))}
    if len(units) > 1:
        raise tally.refusal(
            next(iter(units.values())), f"has one of several units, {listing(units, 4)}. Use one."
        )
    grouped = [label for label in numbers if "," in label and marks == POINT]
    if grouped and all(read_number(label, COMMA) is not None for label in numbers):
        either = " or ".join(grouped[0].replace(",", mark) for mark in (".", ""))
        raise tally.refusal(grouped[0], f"may be {either}. Write it as one of those.")


def commonest_spellings(tally: Tally, source: Source) -> list[str]:
    """The classes of a training file for which --labels lists none."""
    counts = tally.counts
    groups = by_class_key(counts).values()
    names = [max(alike, key=lambda name: (counts[name], name.isprintable(), -len(name))) for alike in groups]
    for name, alike in zip(names, groups):
        if len(alike) > 1:
            logger.info(
                f"{listing(alike, 5)} are one class, {listing([name])}. --labels can keep them apart."
            )
    refuse_placeholders(tally, {name: name for name in names})
    if tally.has_columns and len(names) <= 2:
        raise tally.refusal(
            names[0], "may be a flag or a class. Write flags as 1 and 0, or list the classes with --labels."
        )
    if source.problem_type == "single_label_classification":
        return names
    if not (tally.has_lists or source.label_separator) and (found := joined_label(names, names)):
        label, separator = found
        raise tally.refusal(
            label,
            f"may be several labels or one. Add --label_separator {shlex.quote(separator)} or {AS_CLASSES}.",
        )
    numeric = {label for label in counts if read_number(label) is not None and not split_unit(label)[1]}
    words = [
        name for name in names if name not in numeric and not (CODE.fullmatch(name) or GRADE.fullmatch(name))
    ]
    if words and 2 * sum(counts[label] for label in numeric) >= counts.total():
        word = words[0]
        raise tally.refusal(
            word,
            f"is a text among numbers. Correct it, leave it out with --ignore_labels "
            f"{shlex.quote(word[:60])}, or add {AS_CLASSES} if it is a class.",
        )
    return names


def refuse_placeholders(tally: Tally, labels: dict[str, str]) -> None:
    """`labels` has each class with a spelling of it."""
    # -1 is a class on a scale around 0, and so is - beside +.
    is_scale = labels.keys() & {"-2", "+"} or labels.keys() <= {"-1", "0", "1"}
    odd = [
        name
        for name in labels
        if (PLACEHOLDER.fullmatch(class_key(name)) or name in ("-1", "-100", "-999"))
        and not (is_scale and name in ("-1", "-"))
    ]
    if odd and len(odd) < len(labels):
        every = f" {shlex.join(sorted(labels))}" if len(labels) <= 12 else ", and list all classes"
        is_like_a_flag = any(name.startswith("--") for name in odd)
        listed = f"={shlex.quote(','.join(odd))}" if is_like_a_flag else f" {shlex.join(odd)}"
        raise tally.refusal(
            labels[odd[0]],
            f"may stand for a missing label. To leave such rows out, add --ignore_labels{listed}\n"
            f"If it is a class, add --labels{every}",
        )


def joined_label(labels: Collection[str], others: Collection[str]) -> tuple[str, str] | None:
    """A label that seems to be several, with what separates them. `Sci/Tech` is none, unless both are."""
    known = set(map(class_key, others))
    for separator, needed in {"|": None, ";": any, ",": any, "/": all, "+": all, "&": all, " ": all}.items():
        for label in labels:
            parts = [class_key(part) for part in label.split(separator)]
            if len(parts) > 1 and all(parts) and (not needed or needed(part in known for part in parts)):
                return label, separator
    return None
