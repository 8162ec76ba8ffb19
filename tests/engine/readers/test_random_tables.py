"""Random tables in random dialects give their rows back, or a refusal that names the flag that settles it."""

import csv
import gzip
import io
import json
import random
import re

import pytest

from evenstep.config import ReadingFlags
from evenstep.lib.errors import UserError
from evenstep.lib.readers.reading import read_rows
from evenstep.lib.readers.source import Source
from tests.support.jobs import layouts_of

WORDS = ["tram", "late", "again", "warm", "seat", "driver", "waved", "über", "café", "it's", "2", "text"]
ODD_WORDS = [
    "well,",
    "then;",
    "a|b",
    '"so',
    'so"',
    '"fine"',
    '12"',
    "x\ty",
    "x\ny",
    "x\r\ny",
    "a,b",
    "3,5",
    "#1",
    "\\",
]
WHOLE_TEXTS = ["NA", "null", "None", "0042", "nan", "1.0", '"Quoted"']
HEADERS = [["text", "label"], [" Sentence", "LABEL "], ["remark", "mood"], None]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]


def random_text(rng, forbidden, oddness):
    if rng.random() < 0.1:
        return rng.choice(WHOLE_TEXTS)
    odd = [word for word in ODD_WORDS if not set(word) & set(forbidden)]
    return " ".join(rng.choice(odd if rng.random() < oddness else WORDS) for _ in range(rng.randint(1, 9)))


def write_random_table(rng, folder):
    """The file, its rows, and the flags that describe it fully."""
    delimiter, line_end = rng.choice(",;\t|"), rng.choice(["\n", "\r\n", "\r"])
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, None])
    classes = rng.choice([[0, 1], ["calm", "cross", "glad"], [0.5, 2.25, -1.5, 4]])
    forbidden, oddness = delimiter + "\r\n" if quoting is None else "", rng.choice([0, 0.02, 0.2])
    rows = [
        (random_text(rng, forbidden, oddness), rng.choice(classes)) for _ in range(rng.choice([3, 12, 60]))
    ]
    header, order = rng.choice(HEADERS), rng.choice([1, -1])
    table = [list(row)[::order] for row in ([header] if header else []) + rows]
    if rng.random() < 0.2:
        table.insert(rng.randrange(1, len(table)), rng.choice([[], ["", ""]]))
    titles = rng.choice([[], [], [["Tram survey"], []]]) if header else []
    buffer = io.StringIO()
    for cells in titles + table:
        if quoting is None:
            buffer.write(delimiter.join(map(str, cells)))
        else:
            line = io.StringIO()
            csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(cells)
            buffer.write(line.getvalue().removesuffix("\r\n"))
        buffer.write(line_end)
    content = buffer.getvalue().encode(rng.choice(ENCODINGS))
    path = folder / rng.choice(["t.csv", "t.tsv", "t.txt", "t.csv.gz"])
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    text, label = ("0", "1")[::order]
    flags = {
        "delimiter": delimiter,
        "quoting": "csv" if quoting is not None else "none",
        "header": header is not None,
        "text_column": text,
        "label_column": label,
    }
    return path, rows, flags


def source_with(path, flags):
    chosen = {flag: value for flag, value in flags.items() if flag.endswith("_column")}
    reading = ReadingFlags(**{flag: value for flag, value in flags.items() if flag not in chosen})
    return Source(str(path), chosen=chosen, reading=reading)


def read_following_advice(path, flags):
    """The rows, and the flags that refusals asked for."""
    given = {}
    while True:
        try:
            rows = read_rows(source_with(path, given), layouts_of("classifier"))
            return [(row["text"], row["label"]) for row in rows], given
        except UserError as error:
            named = {flag: flags[flag] for flag in re.findall(r"--(\w+)", str(error)) if flag in flags}
            assert named.keys() - given.keys(), f"no flag is left to try after: {error}"
            given |= named


def is_also_a_quoted_file(rows, flags):
    """Text that happens to be well-formed CSV is read as CSV; no reader could know better."""
    return flags["quoting"] == "none" and flags["delimiter"] in ",;" and any(t[0] == '"' for t, _ in rows)


@pytest.mark.parametrize("seed", range(8))
def test_rows_come_back_or_the_refusal_names_the_flag(tmp_path, seed):
    rng, refused = random.Random(seed), 0
    for _ in range(100):
        path, rows, flags = write_random_table(rng, tmp_path)
        if not is_also_a_quoted_file(rows, flags):
            found, given = read_following_advice(path, flags)
            assert found == rows, path.read_bytes()
            refused += bool(given) and len(rows) > 3
    assert refused <= 15


@pytest.mark.parametrize("seed", range(2))
def test_with_flags_every_table_is_read_and_resumes_anywhere(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        path, rows, flags = write_random_table(rng, tmp_path)
        source = source_with(path, flags)
        reader = read_rows(source, layouts_of("classifier"))
        found = [next(reader) for _ in range(rng.randint(0, len(rows)))]
        rest = list(read_rows(source, layouts_of("classifier"), json.loads(json.dumps(reader.position()))))
        assert rest == list(reader)
        assert [(row["text"], row["label"]) for row in found + rest] == rows, path.read_bytes()
