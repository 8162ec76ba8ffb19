"""Each text format, the choice of columns, and the values that come out."""

import gzip
import io
import json
import logging
import pickle
import random
import time
from functools import partial

import pandas
import pytest

from evenstep.config import ReadingFlags
from evenstep.lib.errors import UserError
from evenstep.lib.readers import fields, json_files, text_file
from evenstep.lib.readers.columns import Column
from evenstep.lib.readers.reading import read_rows
from evenstep.lib.readers.source import Source
from evenstep.lib.readers.values import ClassName, NamedValues
from tests.support.jobs import layouts_of

TWO = [("The tram was late.", 0), ("A kind driver", 1)]


@pytest.fixture
def read(tmp_path):
    """Writes a file and reads it. Flags are keywords, and a row comes back as a tuple of its values."""

    def read(name, content, layouts="classifier", *, source=None, **flags):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        chosen = {flag: flags.pop(flag) for flag in list(flags) if flag.endswith("_column")}
        rows = read_rows(
            Source(str(path), chosen=chosen, reading=ReadingFlags(**flags), **(source or {})),
            layouts_of(layouts) if isinstance(layouts, str) else layouts,
        )
        return [tuple(value for key, value in row.items() if key[0] != "_") for row in rows]

    return read


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    "content",
    [
        "sep=|\r\ntext|label\r\nThe tram was late.|0\r\nA kind driver|1\r\n|\r\n",
        "Survey, spring\ntext,label\nThe tram was late.,0\nA kind driver,1\n",
        "Survey, spring\n\nremark,mood\nThe tram was late.,0\nA kind driver,1\n",
        "Survey;;\n;;\nremark;mood;\nThe tram was late.;0;\nA kind driver;1,0;\n",
        "text,label\nThe tram was late.,0,\nA kind driver,1,\n",
        'text , label\n "The tram was late." , 0\n "A kind driver" , 1.0',
        ",text,label\n0,The tram was late.,0\n1,A kind driver,1\n",
        "0,1\nThe tram was late.,0\nA kind driver,1\n",
        "user_id,remark,date,mood\nu7,The tram was late.,May,0\nu9,A kind driver,June,1\n",
        "\ufefftext,label\nThe tram was late.,0\n\ufefftext,label\nA kind driver,1\n",
        "0\tThe tram was late.\n1\tA kind driver\n",
        jsonl(*({"Text": text, "label": label} for text, label in TWO)),
    ],
)
@pytest.mark.parametrize("name", ["rows.csv", "rows.txt"])
@pytest.mark.parametrize("needs_labels", [True, False])
def test_tables_as_they_are_saved(read, name, content, needs_labels):
    assert read(name, content, source={"needs_labels": needs_labels}) == TWO


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([{"text": text, "label": label} for text, label in TWO]),
        json.dumps(
            {"version": "2", "data": [{"text": text, "label": label} for text, label in TWO]}, indent=1
        ),
        json.dumps(
            {"train": [{"text": t, "label": n} for t, n in TWO], "test": [{"text": "No", "label": 0}]}
        ),
        json.dumps({"text": {"0": TWO[0][0], "1": TWO[1][0]}, "label": {"0": 0, "1": 1}}),
        "\n".join(json.dumps({"text": text, "label": label}, indent=2) for text, label in TWO),
        jsonl({"text": TWO[0][0], "label": "0"}, {"TEXT": TWO[1][0], "Label": 1.0}),
        jsonl(*({"id": "x", "post": {"words": text}, "label": label} for text, label in TWO)),
    ],
)
def test_json_as_it_is_saved(read, content):
    assert read("rows.json", content) == TWO


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nFine,1\nLate, cold,0\nGood,1\n", "line 3: 3 cell"),
        ("a.csv", "text,label\nFine,1\nLate, cold,\nGood,1\n", "line 3: 3 cell"),
        ("a.csv", "text,label\nFine,1\nLate\nGood,1\n", "line 3: 1 cell"),
        ("a.csv", 'text,label\n"Late, cold",1\n"Late, aga', "line 3: a quoted cell.*--quoting"),
        ("a.csv", '"text","label"\n"Fine","1"\n"So "good"","1"\n"Late","0"\n', "line 3: a quoted cell"),
        ("a.tsv", 'text\tlabel\n"Late\t0\nFine\t1\nGap of 9"\t0\n', "line 2.*--quoting"),
        ("a.tsv", 'text\tlabel\nLate\t0\n"Fine"\t1\n', "line 3.*--quoting"),
        ("a.csv", "tram,rail\nbus,road\nferry,sea\n", "line 1.*--header"),
        ("a.csv", "a;b|1\nc;d|0\n", "--delimiter"),
        ("a.csv", "old,new,label\nLate,Early,1\n", "`old` and `new`.*--text_column"),
        ("a.csv", "text,score,rating\nLate,1,2\n", "`score` and `rating`.*--label_column"),
        ("a.csv", "id,text\n1,Late\n", "no label column.*`id` and `text`.*--label_column"),
        ("a.csv", 'text,label\nLate,"1,234"\n', "line 2.*1.234 or 1234"),
        ("a.csv", "text,label\nLate,['a' 'b']\n", "line 2.*no commas"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "```csv\ntext,label\nLate,1\n```\n", "Markdown code fence"),
        ("a.csv", "text,label\nТрамвай,1\n".encode("cp1251"), "not text in UTF-8.*--encoding"),
        ("a.csv", random.Random(0).randbytes(900), "not text in UTF-8.*--encoding"),
        ("a.csv", gzip.compress(str(list(range(99))).encode(), mtime=0), "compressed.*.gz"),
        ("a.csv.gz", gzip.compress(b"text,label\nLate,1\n", mtime=0)[:-9], "can't be read"),
        ("a.txt", "Late again\nA kind driver\n", "no labels.*--train_targets"),
        ("a.jsonl", '{"text": "Late", "label": 0}\n\n{"text": \n', "line 3: not valid JSON"),
        (
            "a.jsonl",
            '{"text": "Late", "label": 0}\n{"text": "\\ud83d", "label": 0}',
            "line 2.*half of a char",
        ),
        ("a.json", '[{"text": ["Late"], "label": 0}]', "row 1.*not a text"),
        ("a.json", '[["text", "label"]]', "row 1.*JSON object"),
    ],
)
def test_refusals_name_the_place_and_the_cause(read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content)


def test_a_stray_quote_far_down_swallows_no_rows(read):
    texts = [f"Stop {n}" for n in range(3000)] + ['"Never, he said', "Fine", 'She said "no" twice']
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == [
        (t, 1) for t in texts
    ]


def test_windows_1252_far_down(read):
    content = "text,label\n" + "Late,0\n" * 5000 + "Café “Nord” – 3 €,1\n"
    assert read("a.csv", content.encode("cp1252"))[-1] == ("Café “Nord” – 3 €", 1)


def test_reading_flags_settle_what_is_ambiguous(read):
    content = 'Made by hand\nтрамвай~"a"\nавтобус~b\n'.encode("cp1251")
    flags = {"encoding": "cp1251", "delimiter": "~", "quoting": "none", "header": False, "skip_rows": 1}
    assert read("a.dat", content, text_column="1", label_column="0", **flags) == [
        ('"a"', "трамвай"),
        ("b", "автобус"),
    ]


def test_a_label_that_is_also_a_column_name_is_no_header(read):
    rows = [("When does it leave?", "review"), ("Late again today", "other"), ("Is it full?", "review")] * 2
    assert read("a.tsv", "".join(f"{text} {n}\t{label}\n" for n, (text, label) in enumerate(rows))) == [
        (f"{text} {n}", label) for n, (text, label) in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("cell", "label"),
    [
        *[("1.0", 1), ("1,0", 1), ("-3", -3), ("2,5", 2.5), ("0,125", 0.125), ("1e-2", 0.01), (".5", 0.5)],
        *[("1.234,5", 1234.5), ("1,234.5", 1234.5), ("1.234", 1.234), ("007", "007"), ("1_0", "1_0")],
        *[("nan", "nan"), ("inf", "inf"), ("[none]", "[none]"), ("cafe\u0301", "café")],
        *[("[]", []), ("[1, 2.0]", [1, 2]), ("['a', 'b']", ["a", "b"])],
    ],
)
def test_labels(read, cell, label):
    [(_, found)] = read("a.tsv", f"text\tlabel\nLate\t{cell}\n")
    assert found == label and isinstance(found, type(label))


def test_other_values_of_a_column_settle_a_decimal_comma(read):
    assert read("a.csv", "text;label\nLate;1,234\nFine;2,5\n") == [("Late", 1.234), ("Fine", 2.5)]


def test_a_label_with_the_separator_is_no_number(read):
    assert read("a.csv", "text;label\nLate;1,2\n", source={"label_separator": ","}) == [("Late", [1, 2])]


def test_json_values_stay_as_they_are(read):
    content = jsonl({"text": " Late\u2028now ", "label": True}, {"text": 42, "label": []})
    assert read("a.jsonl", content) == [(" Late\u2028now ", "true"), ("42", [])]


def test_several_label_columns(read):
    [(_, label)] = read("a.csv", "text,Late,Full\nNo seat,0,1\n", label_column="late, full")
    copy = pickle.loads(pickle.dumps(label))
    assert (type(copy), copy, copy.names) == (NamedValues, [0, 1], ("Late", "Full"))


def test_class_names_survive_pickling():
    copy = pickle.loads(pickle.dumps(ClassName("late", 3)))
    assert (copy, copy.number) == ("late", 3)


def test_empty_rows_are_counted_and_named(tmp_path, caplog):
    path = tmp_path / "a.csv"
    path.write_text('text,label\n"Two\nlines",1\n' + ",1\n" * 12 + "No label,\nFine,0\n")
    reader = read_rows(Source(str(path)), layouts_of("classifier"))
    assert [(row["_file"], row["_line"]) for row in reader] == [(str(path), 2), (str(path), 17)]
    assert reader.skipped == 13
    assert "lines 4, 5, 6, 7, 8, 9, 10, 11, 12, 13 and 3 more" in caplog.text


def test_pairs_are_found_and_flags_override_them(read, caplog):
    caplog.set_level(logging.INFO)
    content = "pair_id,Premise,Hypothesis,label\np1,It rains,It is wet,0\n"
    read = partial(read, layouts="text-classification")
    assert read("a.csv", content) == [("It rains", "It is wet", 0)]
    assert "text from `Premise`, text_pair from `Hypothesis`, label from `label`" in caplog.text
    assert read("a.csv", content, text_column="hypothesis") == [("It is wet", 0)]
    assert read("a.csv", content, text_column="2", text_pair_column="1") == [("It is wet", "It rains", 0)]


def test_a_missing_column_is_an_error_unless_it_is_a_hint(read):
    content = "sentence,label\nLate,0\n"
    with pytest.raises(UserError, match="no column `remark`.*`sentence` and `label`"):
        read("a.csv", content, text_column="remark")
    assert read("a.csv", content, text_column="remark", source={"hints": {"text_column"}}) == [("Late", 0)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Late, and cold\nFine, thanks\n"),
        ("a.csv", "text\nLate, and cold\nFine, thanks\n"),
        ("a.csv", 'text\n"Late, and cold"\n"Fine, thanks"\n'),
        ("a.csv", 'id,text,label\n1,"Late, and cold",\n2,"Fine, thanks",\n'),
        ("a.jsonl", jsonl({"text": "Late, and cold", "by": "Ana"}, {"text": "Fine, thanks", "by": "Bo"})),
    ],
)
def test_files_without_labels(read, name, content):
    assert read(name, content, source={"needs_labels": False}) == [("Late, and cold",), ("Fine, thanks",)]


def test_documents_are_never_stripped_or_cut(read):
    texts = [" One, text, two ", '"Three,\x85four\x0c', "a\tb,c\u2028d"]
    assert read("a.txt", "\r\n \r\n".join(texts), "language-model") == [(text,) for text in texts]
    assert read("a.txt", "a\t1\nb\t0\n", "language-model") == [("a\t1",), ("b\t0",)]
    assert read("a.txt", "id\ttext\n1\tLate\n", "language-model") == [("Late",)]


def test_text_pairs(read):
    assert read("a.csv", "id,article,highlights\n1,A long day,007\n", "seq2seq") == [("A long day", "007")]
    content = jsonl({"translation": {"en": "Late", "sv": "Sen"}})
    with pytest.raises(UserError, match="`translation.en` and `translation.sv`.*--text_column"):
        read("a.jsonl", content, "seq2seq")
    assert read("a.jsonl", content, "seq2seq", text_column="translation.sv") == [("Sen", "Late")]


def test_line_aligned_files(read, tmp_path):
    targets = tmp_path / "targets"
    source = {"targets": str(targets)}
    targets.write_text("1\n0\n1\n\n")
    assert read("a.en", "a\tb\n\nc", "seq2seq", source=source) == [("a\tb", "1"), ("c", "1")]
    assert read("a.en", "a\tb\n\nc", source=source) == [("a\tb", 1), ("c", 1)]
    with pytest.raises(UserError, match="has 2 lines but .* has 4"):
        read("a.en", "a\nb\n", "seq2seq", source=source)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '-DOCSTART- -X- O\n\nIda NN I-PER\n" PU O\n  \n\n# SY O\n'),
        ("a.tsv", 'word\ttag\r\nIda\tI-PER\r\n"\tO\r\n\t\r\n#\tO'),
        ("a.conll", '# sent_id = 1\n1\tIda\tI-PER\n2\t"\tO\n\n# sent_id = 2\n1\t#\tO\n'),
        (
            "a.jsonl",
            jsonl(
                *(
                    {"tokens": w, "pos_tags": w, "ner_tags": t}
                    for w, t in [(["Ida", '"'], ["I-PER", "O"]), (["#"], ["O"])]
                )
            ),
        ),
        ("a.tsv", "tokens\ttags\n['Ida', '\"']\t['I-PER', 'O']\n['#']\t['O']\n"),
    ],
)
def test_tagged_words(read, name, content):
    assert read(name, content, "token-classification") == [(["Ida", '"'], ["I-PER", "O"]), (["#"], ["O"])]


def test_each_word_needs_a_tag(read):
    with pytest.raises(UserError, match="line 2: 2 words but 1 tags"):
        read(
            "a.jsonl",
            jsonl({"tokens": ["a"], "tags": [0]}, {"tokens": ["a", "b"], "tags": [0]}),
            "token-classification",
        )
    with pytest.raises(UserError, match="line 2: 1 column"):
        read("a.conll", "Ida I-PER\nran\nhome O\n", "token-classification")


TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("record", "flags", "row"),
    [
        ({"prompt": "Hi", "messages": TURNS}, {}, (TURNS,)),
        ({"dialog": TURNS, "source": "web"}, {}, (TURNS,)),
        ({"a": TURNS, "b": TURNS[:1]}, {"text_column": "a"}, (TURNS,)),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            {},
            (TURNS,),
        ),
        ({"prompt": "Hi", "completion": " Hello"}, {}, ("Hi", " Hello")),
        ({"q": "Hi", "a": "Hello"}, {"text_column": "q", "label_column": "a"}, ("Hi", "Hello")),
        ({"q": "Hi", "answer": "Hello"}, {"text_column": "q"}, ("Hi", "Hello")),
        ({"instruction": "Add", "input": "", "output": "0"}, {}, ("Add", "", "0")),
        ({"instruction": "Add", "instances": [{"input": "1 2", "output": "3"}]}, {}, ("Add", "1 2", "3")),
    ],
)
def test_chats(read, record, flags, row):
    assert read("a.jsonl", jsonl(record), "chat", **flags) == [row]
    assert read("a.jsonl", jsonl(record, record), "chat", source={"needs_labels": False}, **flags) == [
        row,
        row,
    ]


def test_further_instances_are_not_dropped_in_silence(read):
    content = jsonl(*({"instruction": "Add", "instances": [{"output": "3"}] * count} for count in (1, 2)))
    with pytest.raises(UserError, match="line 2.*instances.0.output"):
        read("a.jsonl", content, "chat")
    assert read("a.jsonl", content, "chat", label_column="instances.0.output") == [("Add", "3")] * 2


def test_a_layout_of_ones_own(read):
    layouts = [(Column("title"), Column("box", ("shape.box",), "raw", is_label=True))]
    assert read("a.jsonl", jsonl({"Title": "Door", "shape": {"box": [[1, 2]]}}), layouts) == [
        ("Door", [[1, 2]])
    ]


@pytest.mark.parametrize("depth", [json_files.MAX_NESTING, 100_000])
@pytest.mark.parametrize("form", ['{"text": "a", "label": 0}\nROW\n', "[ROW]"])
def test_deep_json_is_refused(read, depth, form):
    row = '{"text": "a", "label": 0, "more": ' + "[" * depth + "]" * depth + "}"
    with pytest.raises(UserError, match="nested at most 100 levels"):
        read("a.json", form.replace("ROW", row))


def test_a_long_row_is_read_and_an_endless_one_is_refused_quickly(read):
    assert read("a.csv", f'text,label\n"{"a," * 200_000}",1\n') == [("a," * 200_000, 1)]
    started = time.process_time()
    with pytest.raises(UserError, match="line 2: a row may have at most 32,000,000"):
        read("a.csv", b"text,label\n" + b"a" * (text_file.MAX_ROW_CHARACTERS + 1))
    assert time.process_time() - started < 5


def test_a_document_on_one_line_is_no_row_but_a_long_first_row_is_one(read, monkeypatch):
    for module in (text_file, json_files):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    row = {"text": "a", "label": 0}
    assert read("a.json", json.dumps({"data": [row] * 100})) == [("a", 0)] * 100
    for rows, line in (([row | {"text": "a" * 1000}], 1), ([row, row | {"text": "a" * 1000}, row], 2)):
        with pytest.raises(UserError, match=f"line {line}: a row may have at most"):
            read("a.jsonl", jsonl(*rows))


def test_keys_that_differ_by_row_are_looked_up_in_their_row_alone(read, monkeypatch):
    looked_up, plain = [], fields.dig
    monkeypatch.setattr(fields, "dig", lambda *args: looked_up.append(1) or plain(*args))
    rows = [{"text": "a", "label": 0, "more": {f"{row} {key}": 1 for key in range(5)}} for row in range(100)]
    assert len(read("a.jsonl", jsonl(*rows))) == 100 and len(looked_up) == 2 * 100 * (3 + 5)  # two passes


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_damage_anywhere_in_a_binary_file_is_no_traceback(read, name):
    table, file = pandas.DataFrame({"text": [f"café {n}" for n in range(300)], "label": 0}), io.BytesIO()
    table.to_excel(file, index=False) if name == "a.xlsx" else table.to_parquet(file, compression=None)
    whole, refused = file.getvalue(), 0
    for place in range(0, len(whole), len(whole) // 100):
        try:
            read(name, whole[:place] + b"\xff" * 8 + whole[place + 8 :])
        except UserError as error:
            refused += name in str(error)
    assert refused > 30
