"""All that is known of older formats. Every reader opens a run through it, and it writes nothing.

Format 1 is from two releases: 1a8dc90, the first, and 5356fcb, whose run.json has more keys. Both read
some files differently from today: a label by its own cell, and held-out rows without regard to repeats.
Such a run keeps those rules for its own data. Otherwise it would get other labels and other rows.
"""

import json
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any

from evenstep.lib import storage
from evenstep.lib.context import Rules
from evenstep.lib.errors import UserError, describe_rows
from evenstep.lib.readers import (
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

logger = logging.getLogger(__name__)

Json = dict[str, Any]

OPTIONS_OF_ALL_RUNS = {"block_size", "image_size", "augment", "prefix"}
NEVER_EDITED = (
    *("model/*.safetensors", f"model/{storage.MODEL_NOTES}", "model/adapter_config.json"),
    *("metrics.json", "predictions.jsonl", "report.html"),
)
LOWER_WAS_BETTER = re.compile(
    r".*loss|perplexity|ppl|nll|.*entropy|bp[bc]|n?r?msl?e|m(ed)?ae|[sw]?mape|mase|err(ors?)?|[wct]er"
    r"|distance|deviance|divergence|kl|brier|ece|fid"
)
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "1": 1, "0": 0}


def upgraded_summary(folder: Path, summary: Json) -> Json:
    """run.json in today's form."""
    if summary["format"] == 1:
        summary = from_format_1(folder, summary)
    if isinstance(summary.get("flags"), dict):  # a run from before the flag drew torch's own random numbers
        summary["flags"].setdefault("native_dropout", True)
    return summary


def from_format_1(folder: Path, summary: Json) -> Json:
    has_labels = "surveyed" in summary
    flags = summary.get("flags") or first_release_flags(folder / "config.yaml")
    if "written" not in summary:  # of the other files, there is no telling whether they were edited
        ours = (file for pattern in NEVER_EDITED for file in folder.glob(pattern))
        summary["written"] = {
            f.relative_to(folder).as_posix(): checksum_at(f, storage.stamp(f)) for f in ours
        }
    if "made_from" in summary:  # the project's files have moved since, and its loop was rewritten
        summary["made_from"] = summary["made_from"] | {"project_code": {}, "loop": None}
    fitted = json.dumps([summary.get("surveyed"), summary.get("state")])
    rules = {"numeric_classes": re.findall(r'"([-+\d.eE]+)"', fitted), "has_stored_labels": has_labels}
    upgraded = {"format": storage.FORMAT, "flags": upgraded_flags(flags), "rules": rules}
    return summary | upgraded | {"format_1_rows_version": summary.get("rows_version", 1)}


def first_release_flags(path: Path) -> Json:
    """Only config.yaml held them."""
    flags = storage.read_yaml(path) if path.is_file() else {}
    if path.is_file() and not flags.keys() >= {"task", "ddp_timeout"}:
        raise UserError(f"{path} is incomplete. Fix it, or delete it and give all of the run's flags again.")
    return flags


@cache
def checksum_at(file: Path, stamp: Any) -> int:
    """A job opens run.json several times, and a model may be large."""
    return storage.checksum(file)


def is_format_1_on_disk(summary: Json) -> bool:
    """Until a job goes on with the run, and writes its run.json again."""
    return "format_1_rows_version" in summary


def upgraded_flags(flags: Json) -> Json:
    """What those releases did with no flag, where a flag now says so."""
    flags = flags.copy()
    if flags.get("block_size"):
        flags.setdefault("keep_linebreaks", False)
    keeps_best = flags.get("load_best_model_at_end") or flags.get("early_stopping_patience")
    if keeps_best and flags.get("greater_is_better") is None:
        words = re.split(r"[\W_]+", str(flags.get("metric_for_best_model")).lower())
        flags["greater_is_better"] = not any(map(LOWER_WAS_BETTER.fullmatch, words))
    return flags


def upgraded_config(flags: Json, summary: Json) -> Json:
    """A run's config.yaml in today's form."""
    if summary["flags"]["native_dropout"]:
        flags = {"native_dropout": True} | flags
    return upgraded_flags(flags) if is_format_1_on_disk(summary) else flags


def without_other_tasks_options(flags: Json, own: Collection[str]) -> Json:
    """config.yaml held the options of every built-in task, and a copy of it may serve as a recipe."""
    foreign = OPTIONS_OF_ALL_RUNS.difference(own) if flags.keys() >= OPTIONS_OF_ALL_RUNS else ()
    return {name: value for name, value in flags.items() if name not in foreign}


def upgraded_checkpoint(state: Json, summary: Json) -> Json:
    """A checkpoint's state.json in today's form."""
    if state["format"] > 1:
        return state
    progress = state["progress"]
    was_last = summary["finished"] or progress["step"] == summary["steps"]
    progress = {"awaits_evaluation": was_last and not progress["stopped_early"]} | progress
    return state | {"progress": progress | {"position": without_encodings(progress["position"])}}


def without_encodings(position: Any) -> Any:
    """A place in a text file was its offset, its line and its encoding."""
    if isinstance(position, dict):
        return {key: without_encodings(value) for key, value in position.items()}
    if isinstance(position, list):
        is_place = len(position) == 3 and list(map(type, position[:2])) == [str, int]
        return position[:2] if is_place else list(map(without_encodings, position))
    return position


def missing_outline(tensor_names: Iterable[str]) -> Json:
    """The first release stored the tensors of one optimizer, and no outline of the named state."""
    optimizer: Json = {}
    for found in filter(None, (re.fullmatch(r"optimizer/(.+)/(\w+)", name) for name in tensor_names)):
        optimizer.setdefault(found[1], {})[found[2]] = ...
    return {"optimizer": optimizer}


def rows_may_differ(summary: Json, kind: type) -> bool:
    """Whether the same files may now give other rows. The first release read Excel's errors as texts."""
    if not is_format_1_on_disk(summary):
        return False
    files = f"{summary['flags'].get('train_data')} {summary['flags'].get('eval_data')}".lower()
    has_sheets = ".xls" in files and not summary["rules"]["has_stored_labels"]
    return has_sheets or (
        any(map(reads_differently_now, kind.__mro__)) and summary["format_1_rows_version"] == 1
    )


def reads_differently_now(kind: type) -> bool:
    """Compared with `rows_version` 1. A copy of the example from that time has no `input_of`."""
    if kind.__module__.startswith("evenstep."):
        return kind.__name__ in ("Chat", "ImageClassification", "DatasetTask")
    return kind.__name__ == "QuestionAnswering" and "input_of" in vars(kind)


def comparable(earlier: Json, now: Json, kind: type) -> Json:
    """`earlier`, to be compared with `now` for a resume, without the differences that an upgrade explains."""
    if not is_format_1_on_disk(earlier):
        return earlier
    # A multilingual model needs these flags now.
    languages = {name: now["flags"][name] for name in ("source_lang", "target_lang")}
    earlier = earlier | {"flags": languages | earlier["flags"]}
    if rows_may_differ(earlier, kind):
        if earlier["data"] != now["data"] and earlier["steps"] and now["steps"]:
            earlier["steps"] = min(earlier["steps"], now["steps"])
        if "made_from" in earlier:
            earlier["made_from"] = earlier["made_from"] | {"examples": now["made_from"]["examples"]}
        earlier["data"] = now["data"]
    return earlier


def warn_of_corrections(earlier: Json, now: Json, kind: type) -> None:
    """When a run goes on."""
    is_first_release = is_format_1_on_disk(earlier) and not earlier["rules"]["has_stored_labels"]
    if is_first_release or rows_may_differ(earlier, kind):
        changes = [
            f" Its {role} data was {describe_rows(before)}, and is now {describe_rows(now['data'][role])}."
            for role, before in earlier["data"].items()
            if before != now["data"][role]
        ]
        logger.warning(
            "Since this run began, some rules for reading and encoding rows were corrected. It goes on with "
            f"the corrected ones, and keeps its labels and its head.{''.join(changes)}"
        )


def refuse_incomplete_model(folder: Path, summary: Json) -> None:
    """Format 1 could save adapters without the random weights that they were trained on."""
    if summary["flags"].get("from_scratch") and (folder / "model" / storage.ADAPTER_CONFIG).exists():
        resume = storage.resume_command(folder)
        raise UserError(f"These adapters were trained on random weights. Save both: {resume} --merge_lora")


def rules_of(summary: Json) -> Rules:
    """For a job that reads the data of this run again."""
    if not (stored := summary.get("rules")):
        return Rules()
    off: Any = {rule.name: False for rule in fields(Rules)}
    return Format1Rules(**off, **stored | {"numeric_classes": tuple(stored["numeric_classes"])})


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
class Format1Rules(Rules):
    numeric_classes: tuple[str, ...] = ()
    has_stored_labels: bool = True

    def to_store(self) -> Json:
        return {"numeric_classes": self.numeric_classes, "has_stored_labels": self.has_stored_labels}

    def source(self, source: Source, config: Any) -> Source:
        return replace(
            source,
            without=(),
            classes=tuple(config.labels or ()),
            trained_on={},
            keeps_unlabelled=False,
            guess_encoding=self.guess_encoding,
            read_label=partial(self.read_label, source),
        )

    def guess_encoding(self, sample: bytes) -> str:
        import charset_normalizer

        wide = [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]
        whole_lines = sample[: sample.rfind(b"\n") // 4 * 4] if len(sample) >= 8_000_000 else sample
        found = charset_normalizer.from_bytes(
            whole_lines, cp_isolation=["utf_8", *wide, "cp1252"], threshold=0.5
        )
        return min((match.encoding for match in found), key="utf_8".__ne__, default="utf_8")

    def read_label(self, source: Source, value: Any) -> Any:
        if isinstance(value, NamedValues):
            labels = [self.read_label(source, one) for one in value]
            return None if None in labels else NamedValues(labels, value.names)
        label = self.by_cell(value, source.label_separator)
        return None if str(label) in source.ignore_labels else label

    def by_cell(self, value: Any, separator: str | None = None) -> Any:
        value = spelled_list(value, or_else=value) if type(value) is str else value
        if isinstance(value, ClassName):
            return None if value.number < 0 else value
        if isinstance(value, list):
            return list(map(self.by_cell, value))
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

    def label(self, label: Any, config: Any) -> Any:
        """A label as the built-in classifiers take it now: split, and with flags as numbers."""
        if (separator := config.label_separator) and not isinstance(label, list):
            label = [self.by_cell(part.strip()) for part in str(label).split(separator) if part.strip()]
        if not self.has_stored_labels or config.problem_type == "single_label_classification":
            return label
        if isinstance(label, str) and re.fullmatch(r"\[( *(-?[\d.]+|True|False)\s*){2,}\]", label):
            label = [self.by_cell(part.rstrip(".")) for part in label[1:-1].split()]
        if not isinstance(label, list):
            narrow = unicodedata.normalize("NFKC", label) if type(label) is str else label
            return self.by_cell(narrow) if narrow != label and is_number(narrow) else label
        flags = [FLAGS.get(str(part).strip().casefold()) for part in label]
        if isinstance(label, NamedValues) and None not in flags:
            return NamedValues(flags, label.names)
        return (
            flags
            if len(label) > 1 and {str(part).casefold() for part in label} <= {"true", "false"}
            else label
        )

    def classes(self, seen: Collection[Any], of_model: list[str] | None, in_order: list[str]) -> list[str]:
        """The first release didn't store its labels. It kept a model's if they covered the data's."""
        if self.has_stored_labels:
            return []
        names = set(of_model or ())
        are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
        numbers = set() if are_numbers else set(map(str, range(len(names))))
        is_kept = all(
            str(label) in names or str(getattr(label, "number", label)) in numbers for label in seen
        )
        return of_model if of_model and is_kept else in_order
