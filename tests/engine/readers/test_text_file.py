"""Bytes -> lines."""

import bz2
import gzip
import lzma
import tracemalloc
from contextlib import closing

import pytest

from evenstep.lib.errors import UserError
from evenstep.lib.readers import text_file
from evenstep.lib.readers.text_file import Lines

WESTERN = "text,label\r\nThe café was “fine”,1\r\nA kind driver waved at the tram,0\r\n"


def text_of(path, content, encoding=None):
    path.write_bytes(content)
    with closing(Lines(path, encoding)) as lines:
        return "".join(lines)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "cp1252"]
)
@pytest.mark.parametrize(
    ("name", "pack"),
    [("a[1].csv", bytes), ("a.GZ", gzip.compress), ("a.bz2", bz2.compress), ("a.xz", lzma.compress)],
)
def test_each_encoding_and_compression_and_only_utf_8_goes_unmentioned(
    tmp_path, caplog, encoding, name, pack
):
    caplog.set_level("INFO", "evenstep")
    assert text_of(tmp_path / name, pack(WESTERN.encode(encoding))) == WESTERN
    assert ("--encoding" in caplog.text) == (not encoding.startswith("utf-8"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(8))
def test_the_sample_does_not_end_inside_a_character(tmp_path, monkeypatch, encoding, shift):
    monkeypatch.setattr(text_file, "SAMPLE_BYTES", 400)
    text = "The tram was late again.\n" * 6 + "a" * shift + "é😀语" * 200
    assert text_of(tmp_path / "a.txt", text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text", ["∑ x² ≤ ±√2 5°C µm,1\n½ × 5°C ±√2 the,0\n", "été,à\nété,où\n", "电车又晚点了\n", "é\n"]
)
def test_utf_8_is_preferred_where_several_encodings_fit(tmp_path, text):
    assert text_of(tmp_path / "a.txt", text.encode()) == text


def test_windows_1252_that_is_rich_in_symbols_is_text(tmp_path):
    text = "text,label\n" + "“wow” £5… it’s ½ price,1\n" * 20
    assert text_of(tmp_path / "a.txt", text.encode("cp1252")) == text


def test_what_does_not_decode_past_the_sample_names_its_line_and_the_flag(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "SAMPLE_BYTES", 400)
    text = "Late again\n" * 3000 + "Café\n"
    with pytest.raises(UserError, match="line 3001.*--encoding"):
        text_of(tmp_path / "a.txt", text.encode("cp1252"))
    assert text_of(tmp_path / "a.txt", text.encode("cp1252"), "cp1252") == text


def test_a_byte_order_mark_wins_over_the_flag_and_a_bad_flag_is_named(tmp_path):
    assert text_of(tmp_path / "a.txt", WESTERN.encode("utf-8-sig"), "cp1251") == WESTERN
    for flag in ("latin-99", "rot13", "ascii", "utf-16"):
        with pytest.raises(UserError, match="--encoding"):
            text_of(tmp_path / "a.txt", WESTERN.encode(), flag)


def test_memory_does_not_grow_with_the_file(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(("café " * 200 + "\n").encode() * 8000, 1) * 15)  # 144 MB
    tracemalloc.start()
    with closing(Lines(tmp_path / "a.gz")) as lines:
        count = sum(1 for _ in lines)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 120_000 and peak < 8 * text_file.SAMPLE_BYTES


@pytest.mark.parametrize(
    "odd", ["\u200b", "\xad", "\u200f", "\ufe0f", "\ue000", "\x1b[0m é", "\x85", "\ufffd"]
)
def test_valid_utf_8_is_utf_8(tmp_path, odd):
    for words in (["A"], ["A", "Buses", "Our"], ["The tram was late again."] * 40):
        text = "text,label\n" + "".join(f"{word}{odd},good\n" for word in words)
        assert text_of(tmp_path / "a.csv", text.encode()) == text


@pytest.mark.parametrize("accented", ["The café was full.", "It’s fine.", "Schön und groß"])
@pytest.mark.parametrize("count", [1, 20])
def test_a_file_of_two_encodings_is_refused_at_its_line(tmp_path, accented, count):
    content = f"{accented},good\n".encode() * count + f"{accented},bad\n".encode("cp1252")
    with pytest.raises(UserError, match=f"line {count + 1}: .*UTF-8"):
        text_of(tmp_path / "a.csv", content)


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Słaba jakość, częste błędy.,zły\n"),
        ("cp1251", "Трамвай опять опоздал.,плохо\n"),
        ("shift_jis", "電車がまた遅れました。,悪い\n"),
    ],
)
def test_another_code_page_is_not_garbled(tmp_path, encoding, line):
    text = "text,label\n" + line * 10
    with pytest.raises(UserError, match="line 2.*--encoding"):
        text_of(tmp_path / "a.csv", text.encode(encoding))
    assert text_of(tmp_path / "a.csv", text.encode(encoding), encoding) == text
