"""Runs that earlier releases stored: 1a8dc90, the first, and 5356fcb. Nothing here writes to a run.

Both read some files in another way than today: a label by its own cell, and held-out rows without regard
to repeats. Such a run keeps those rules for its own data, or it would get other labels and other rows.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from evenstep import storage
from evenstep.config import Config
from evenstep.readers import (
    BadValue,
    ClassName,
    NamedValues,
    Source,
    as_text,
    is_empty,
    is_number,
    read_number,
    spelled_list,
)
from evenstep.stored_runs import read_run_config, read_summary

NEVER_EDITED = (
    *("model/*.safetensors", f"model/{storage.MODEL_NOTES}", "model/adapter_config.json"),
    *("metrics.json", "predictions.jsonl", "report.html"),
)
LOWER_WAS_BETTER = re.compile(
    r".*loss|perplexity|ppl|nll|.*entropy|bp[bc]|n?r?msl?e|m(ed)?ae|[sw]?mape|mase|err(ors?)?|[wct]er"
    r"|distance|deviance|divergence|kl|brier|ece|fid"
)
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "1": 1, "0": 0}


def upgraded_summary(folder: Path) -> dict[str, Any]:
    """run.json in today's form. Of the run's other files, there is no telling whether they were edited."""
    summary = read_summary(folder)
    if not summary or {"flags", "written"} <= summary.keys():
        return summary
    ours = (file for pattern in NEVER_EDITED for file in folder.glob(pattern))
    written = {file.relative_to(folder).as_posix(): storage.checksum(file) for file in ours}
    return {"flags": read_run_config(folder), "written": written} | summary


def upgraded_progress(progress: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    was_last = summary["finished"] or progress["step"] == summary["steps"]
    return {"awaits_evaluation": was_last and not progress["stopped_early"]} | progress


def is_read_anew(summary: dict[str, Any], rows_version: int) -> bool:
    """Whether the same files may now give other rows. The first release read Excel's errors as texts."""
    has_sheets = any(
        ".xls" in str(summary["flags"].get(flag)).lower() for flag in ("train_data", "eval_data")
    )
    return summary.get("rows_version", 1) != rows_version or (has_sheets and "surveyed" not in summary)


def is_corrected(summary: dict[str, Any], rows_version: int) -> bool:
    return "surveyed" not in summary or summary.get("rows_version", 1) != rows_version


def keep_older_rules(config: Config, summary: dict[str, Any]) -> None:
    """For a job that reads the data of this run again."""
    if not summary or summary.get("columns") is not None:
        return
    fitted = json.dumps([summary.get("surveyed"), summary["state"]])
    config.older_run = OlderRun(tuple(re.findall(r'"([-+\d.eE]+)"', fitted)), "surveyed" in summary)
    if config.keeps_best and config.greater_is_better is None:
        words = re.split(r"[\W_]+", config.metric_for_best_model.lower())
        config.settle(greater_is_better=not any(map(LOWER_WAS_BETTER.fullmatch, words)))


class Spelled(float):
    """The class `4.10`, which such a run's rows hold as a number."""

    text: str

    def __str__(self) -> str:
        return self.text


class SpelledWhole(int):
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class OlderRun:
    numeric_classes: tuple[str, ...]
    has_stored_labels: bool

    def guess_encoding(self, sample: bytes) -> str:
        import charset_normalizer

        wide = [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]
        whole_lines = sample[: sample.rfind(b"\n") // 4 * 4] if len(sample) >= 8_000_000 else sample
        found = charset_normalizer.from_bytes(
            whole_lines, cp_isolation=["utf_8", *wide, "cp1252"], threshold=0.5
        )
        return min((match.encoding for match in found), key="utf_8".__ne__, default="utf_8")

    def label_reader(self, source: Source) -> Callable[[Any], Any]:
        def read(value: Any) -> Any:
            if isinstance(value, NamedValues):
                labels = list(map(read, value))
                return None if None in labels else NamedValues(labels, value.names)
            label = self.label(value, source.label_separator)
            return None if str(label) in source.ignore_labels else label

        return read

    def label(self, value: Any, separator: str | None = None) -> Any:
        value = spelled_list(value, or_else=value) if type(value) is str else value
        if isinstance(value, ClassName):
            return None if value.number < 0 else value
        if isinstance(value, list):
            return list(map(self.label, value))
        if is_empty(value) or isinstance(value, bool):
            return as_text(value)
        if not isinstance(value, str | int | float | Decimal):
            raise BadValue(f"{str(value)[:60]} is not a label")
        if isinstance(value, str) and ((separator and separator in value) or not is_number(value)):
            return unicodedata.normalize("NFC", value)
        text = re.sub(r"[^-+\deE.,]|[.,](?=.*[.,])", "", str(value).replace("\N{MINUS SIGN}", "-"))
        number: Any = read_number(text := text.replace(",", "."))
        if text in self.numeric_classes and text != str(number):
            number = SpelledWhole(number) if isinstance(number, int) else Spelled(number)
            number.text = text
        return number

    def as_today(self, label: Any, config: Config) -> Any:
        """A label as the built-in classifiers take it now: split, and with flags as numbers."""
        if (separator := config.label_separator) and not isinstance(label, list):
            label = [self.label(part.strip()) for part in str(label).split(separator) if part.strip()]
        if not self.has_stored_labels or config.problem_type == "single_label_classification":
            return label
        if isinstance(label, str) and re.fullmatch(r"\[( *(-?[\d.]+|True|False)\s*){2,}\]", label):
            label = [self.label(part.rstrip(".")) for part in label[1:-1].split()]
        if not isinstance(label, list):
            narrow = unicodedata.normalize("NFKC", label) if type(label) is str else label
            return self.label(narrow) if narrow != label and is_number(narrow) else label
        flags = [FLAGS.get(str(part).strip().casefold()) for part in label]
        if isinstance(label, NamedValues) and None not in flags:
            return NamedValues(flags, label.names)
        return (
            flags
            if len(label) > 1 and {str(part).casefold() for part in label} <= {"true", "false"}
            else label
        )

    def first_classes(self, seen: Collection[Any], of_model: list[str] | None) -> list[str] | None:
        """The first release didn't store its labels. It kept a model's if they covered the data's."""
        names = set(of_model or ())
        are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
        numbers = set() if are_numbers else set(map(str, range(len(names))))
        is_kept = all(
            str(label) in names or str(getattr(label, "number", label)) in numbers for label in seen
        )
        return of_model if is_kept else None
