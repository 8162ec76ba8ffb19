"""predictions.jsonl, and predictions.csv for a spreadsheet."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evenstep.engine.reporting.evaluation import Evaluation
from evenstep.engine.run_folder.log import finite_or_null
from evenstep.lib import storage
from evenstep.lib.extensions import extensions_of
from evenstep.lib.readers import Original
from evenstep.task import Prediction

FORMULA = re.compile(r"(?!-\d+([.,]\d+)?([eE][-+]?\d+)?\Z)(\s*[=+\-@]|[\t\r])")  # a plain number is none


def write_predictions(folder: Path, evaluation: Evaluation, prefix: str = "") -> list[str]:
    """Returns the names of the files."""
    jsonl, table = f"{prefix}predictions.jsonl", f"{prefix}predictions.csv"
    originals = evaluation.split.originals
    records = list(originals.records) if originals else []  # each pass over the cache would unpickle them
    by_index = {
        index: {"index": index, "prediction": None, "line": r.line} for index, r in enumerate(records)
    }
    by_index |= {line["index"]: line for line in evaluation.predictions}
    lines = list(by_index.values())
    with (
        storage.written_aside(folder / jsonl) as partial,
        partial.open("w", encoding="utf-8") as file,
    ):
        file.writelines(json.dumps(finite_or_null(line)) + "\n" for line in lines)
    if not records and evaluation.config.eval_data and extensions_of(evaluation.task).numbers_its_rows:
        records = [Original("", 0, [("item", row["item"])]) for row in evaluation.split.rows]
    if not records or any(record.cells is None for record in records):
        return [jsonl]
    with storage.written_aside(folder / table) as partial:
        write_table(partial, records, lines)
    return [jsonl, table]


def write_table(path: Path, records: Sequence[Original], lines: list[Prediction]) -> None:
    added = ["prediction", "probability"] if any("probability" in line for line in lines) else ["prediction"]
    columns = list(dict.fromkeys(column for record in records for column in by_column(record)))
    header = [f"input_{name}" if name in added else name for name, _ in columns]
    # Without the byte-order mark, Excel takes the file for the system's old encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(as_cell, header + added))
        for cells, line in zip(map(by_column, records), map(finite_or_null, lines), strict=True):
            writer.writerow(map(as_cell, [*map(cells.get, columns), *map(line.get, added)]))


def by_column(record: Original) -> dict[tuple[str, int], Any]:
    """By name and occurrence, since two columns may share a name, and two files may differ in theirs."""
    seen: Counter[str] = Counter()
    cells = {}
    for name, value in record.cells or ():
        seen[name] += 1
        cells[name, seen[name]] = value
    return cells


def as_cell(value: Any) -> str:
    is_nested = isinstance(value, list | dict | bool)
    text = json.dumps(value, ensure_ascii=False) if is_nested else "" if value is None else str(value)
    return f"'{text}" if FORMULA.match(text) else text
