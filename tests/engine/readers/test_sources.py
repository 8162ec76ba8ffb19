"""Folders, globs, binary formats and data sets; positions and signatures."""

import json
from itertools import islice

import datasets
import openpyxl
import pytest
from PIL import Image

from evenstep.config import ReadingFlags
from evenstep.lib.errors import UserError
from evenstep.lib.readers import files
from evenstep.lib.readers.reading import read_rows, signature
from evenstep.lib.readers.source import Source
from tests.support.jobs import layouts_of

MOODS = ["cross", "glad"]


def column(key, path, layouts="classifier", **fields):
    return [row.get(key) for row in read_rows(Source(str(path), **fields), layouts_of(layouts))]


def write_tables(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"text,label\n{name},1\n")


def write_images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(folder / name, format="png")


def write_book(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)


def stops(count, name="Stop"):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=MOODS))
    columns = {"text": [f"{name} {n}" for n in range(count)], "label": [n % 2 for n in range(count)]}
    return datasets.Dataset.from_dict(columns, features)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Makes the name `someone/stops` load a local folder of Parquet files."""
    folder, load = tmp_path / "stand-in", datasets.load_dataset
    for name, count in [("train-0", 300), ("train-1", 300), ("validation", 3), ("test", 2)]:
        stops(count, name).to_parquet(folder / f"{name}.parquet", batch_size=100)

    def load_stand_in(name, *args, **flags):
        if name != "someone/stops":
            raise FileNotFoundError("no such data set")
        return load(str(folder), *args, cache_dir=str(tmp_path / "cache"), **flags)

    monkeypatch.setattr(datasets, "load_dataset", load_stand_in)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def test_a_folder_is_its_files_in_order(tmp_path):
    write_tables(tmp_path, "b.csv", "a.csv", ".hidden.csv", "README.md")
    assert column("text", tmp_path) == column("text", tmp_path / "[ab].csv") == ["a.csv", "b.csv"]


@pytest.mark.parametrize(
    "names", [["train.csv", "dev.csv", "test.csv"], ["train/a.csv", "val/a.csv", "test/a.csv"]]
)
def test_splits_are_never_merged(tmp_path, names):
    write_tables(tmp_path, *names)
    for path in (tmp_path, tmp_path / "**" / "*.csv"):
        assert column("text", path) == names[:1]
        assert column("text", path, role="eval") == names[1:2]
        assert column("text", path, role="eval", reading=ReadingFlags(eval_split="test")) == names[2:]


def test_training_files_are_not_taken_for_evaluation(tmp_path):
    write_tables(tmp_path, "train.csv")
    with pytest.raises(UserError, match="`train`.*--eval_split"):
        column("text", tmp_path, role="eval")


def test_a_folder_of_several_kinds_is_refused(tmp_path):
    write_tables(tmp_path, "train.en", "train.de")
    with pytest.raises(UserError, match="mixes `.de` and `.en`"):
        column("text", tmp_path)


def test_a_corpus_is_not_read_in_part(tmp_path):
    for name in ("a.txt", "b.md", "c.html", "README.md"):
        (tmp_path / name).write_text(f"the words of {name}\n")
    with pytest.raises(UserError, match="mixes `.html`, `.md` and `.txt`"):
        files.find_files(str(tmp_path), Source(str(tmp_path)))
    assert files.find_files(str(tmp_path), Source(str(tmp_path), strict=False)) == [tmp_path / "a.txt"]


@pytest.mark.parametrize(
    "data, note", [("a.csv", "notes.md"), ("train.txt", "paper.pdf"), ("a.txt", "README.md")]
)
def test_notes_beside_the_data_are_skipped(tmp_path, data, note):
    write_tables(tmp_path, data, note)
    assert files.find_files(str(tmp_path), Source(str(tmp_path))) == [tmp_path / data]


@pytest.mark.parametrize(
    "name", ["trian.csv", "data/trian.jsonl.gz", "./folder", "a/b/c", "*.nothing", "sample:no"]
)
def test_a_missing_file_is_not_looked_for_on_the_hub(name, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("asked the Hub"))
    for attempt in (signature, lambda source: read_rows(source, layouts_of("classifier"))):
        with pytest.raises(UserError, match="no file or folder|No file matches"):
            attempt(Source(name))


def test_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLES", tmp_path)
    write_tables(tmp_path, "a.csv")
    assert column("text", "sample:a.csv") == ["a.csv"]


def test_sheets(tmp_path):
    path, table = (
        tmp_path / "a.xlsx",
        [["Survey"], [], ["Text", "Label"], ["007", 1.0], [42, 2.5], ["No label"]],
    )
    write_book(path, Notes=[["Collected in May"]], Answers=table)
    rows = read_rows(Source(str(path)), layouts_of("classifier"))
    assert [(row["text"], row["label"], row["_line"]) for row in rows] == [("007", 1, 4), ("42", 2.5, 5)]
    assert rows.skipped == 1
    write_book(path, May=table, June=[["text", "label"], ["Late", 0]])
    with pytest.raises(UserError, match="`May` and `June`.*--sheet"):
        column("text", path)
    assert column("text", path, reading=ReadingFlags(sheet="june")) == ["Late"]


def test_class_labels_keep_name_and_number(tmp_path):
    stops(2).to_parquet(tmp_path / "a.parquet")
    unlabelled = stops(2).map(lambda _: {"label": -1})
    datasets.DatasetDict(train=stops(2), test=unlabelled).save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "a.parquet", tmp_path / "saved", tmp_path / "saved" / "train"):
        assert [(label, label.number) for label in column("label", path)] == [("cross", 0), ("glad", 1)]
    assert column("label", tmp_path / "saved", role="eval", needs_labels=False) == [None, None]


def test_lists_of_class_labels(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER"]))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    datasets.Dataset.from_dict({"tokens": [["Ida", "ran"]], "ner_tags": [[1, 0]]}, features).save_to_disk(
        tmp_path
    )
    assert column("label", tmp_path, "token-classification") == [["B-PER", "O"]]


@pytest.mark.parametrize("streaming", [False, True])
def test_hub_data_sets(hub, streaming):
    name = "someone/stops"
    assert column("label", name, role="eval", streaming=streaming) == ["cross", "glad", "cross"]
    reading = ReadingFlags(train_split="test")
    assert column("text", name, reading=reading, streaming=streaming) == ["test 0", "test 1"]
    assert len(column("text", name, reading=ReadingFlags(train_split="dev"), streaming=streaming)) == 3
    assert_resumes(Source(name, streaming=streaming), "classifier", 600)
    signatures = [signature(Source(name, role, streaming=streaming)) for role in ("train", "train", "eval")]
    assert signatures == [None] * 3 if streaming else signatures[0] == signatures[1] != signatures[2]
    with pytest.raises(UserError, match="no file or folder here.*no such data set"):
        column("text", "someone/else", streaming=streaming)


def test_a_data_sets_failure_comes_with_its_cause(monkeypatch):
    def load(*args, **flags):
        raise RuntimeError("An error occurred while generating") from ValueError("line 7 is torn")

    monkeypatch.setattr(datasets, "load_dataset", load)
    with pytest.raises(UserError, match="line 7 is torn"):
        column("text", "someone/torn")


def test_class_folders(tmp_path):
    write_images(tmp_path, "train/b.PNG", "train/a.jpg", "bus/x/c.png", "bus/.d.png", "bus/e.txt")
    assert column("label", tmp_path, "image-classification") == ["bus", "train", "train"]
    assert column("image", tmp_path, "image-classification") == [
        tmp_path / n for n in ("bus/x/c.png", "train/a.jpg", "train/b.PNG")
    ]
    assert column("label", tmp_path / "train", "image-classification", needs_labels=False) == [None, None]
    with pytest.raises(UserError, match="no labels"):
        column("label", tmp_path / "train", "image-classification")


def test_class_folders_inside_splits(tmp_path):
    write_images(tmp_path, "train/0/a.png", "train/1/a.png", "test/1/a.png")
    assert column("label", tmp_path, "image-classification") == [0, 1]
    assert column("label", tmp_path, "image-classification", role="eval") == [1]


def test_a_table_of_image_paths(tmp_path):
    write_images(tmp_path, "photos/a.png")
    table = tmp_path / "metadata.csv"
    table.write_text("photo,label\nphotos/a.png,bus\n")
    assert (
        column("image", table, "image-classification")
        == column("image", tmp_path, "image-classification")
        == [tmp_path / "photos/a.png"]
    )
    table.write_text("photo,label\nphotos/b.png,bus\n")
    with pytest.raises(UserError, match="line 2.*no image `photos/b.png`"):
        column("image", table, "image-classification")


def test_an_image_column_is_not_decoded(tmp_path):
    features = datasets.Features(img=datasets.Image(), label=datasets.Value("int8"))
    dataset = datasets.Dataset.from_dict({"img": [{"bytes": b"abc", "path": None}], "label": [1]}, features)
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert (
        column("image", tmp_path / "saved", "image-classification")
        == column("image", tmp_path / "a.parquet", "image-classification")
        == [b"abc"]
    )


def assert_resumes(source, layouts, count):
    """Each stretch is read by a new reader, from the position that the one before it gave."""
    layouts = layouts_of(layouts)
    whole, found, position = list(read_rows(source, layouts)), [], None
    for stretch in (0, 1, 0, 130, 169, 7, None, None):
        reader = read_rows(source, layouts, position)
        found += islice(reader, stretch)
        position = json.loads(json.dumps(reader.position()))
    assert len(whole) == count
    assert found == whole


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet", "a.xlsx", "saved", "*.csv"])
def test_positions(tmp_path, name):
    data = stops(400, "Café")
    data.to_csv(tmp_path / "a.csv")
    data.to_csv(tmp_path / "b.csv", encoding="utf-16")
    data.to_json(tmp_path / "a.jsonl")
    (tmp_path / "a.json").write_text(json.dumps(data.to_list()))
    data.to_parquet(tmp_path / "a.parquet", batch_size=100)
    data.save_to_disk(tmp_path / "saved")
    write_book(tmp_path / "a.xlsx", Stops=[["text", "label"], *(list(row.values()) for row in data)])
    assert_resumes(Source(str(tmp_path / name)), "classifier", 800 if "*" in name else 400)


def test_positions_in_text_files(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("".join(f"café{n} O\r\n\r\n" for n in range(400)).encode("cp1252"))
    assert_resumes(Source(str(path)), "language-model", 400)
    assert_resumes(Source(str(path)), "token-classification", 400)
    assert_resumes(Source(str(path), targets=str(path)), "seq2seq", 400)


def test_a_resumed_reader_does_not_read_the_rows_before_it(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label\n" + "".join(f"Stop {n},1\n" for n in range(5000)))
    reader = read_rows(Source(str(path)), layouts_of("classifier"))
    assert len(list(islice(reader, 4000))) == 4000
    position = reader.position()
    path.write_text(path.read_text().replace("Stop 3000", "Stop,3000"))
    assert next(read_rows(Source(str(path)), layouts_of("classifier"), position))["text"] == "Stop 4000"


def test_signatures_follow_the_content(tmp_path):
    write_tables(tmp_path, "a.txt", "b.txt")
    write_images(tmp_path, "images/bus/a.png")
    stops(2).save_to_disk(tmp_path / "saved")
    for source, change in [
        (Source(str(tmp_path / "a.txt")), lambda: (tmp_path / "a.txt").write_text("text,label\na.txt,0\n")),
        (
            Source(str(tmp_path / "a.txt"), targets=str(tmp_path / "b.txt")),
            lambda: (tmp_path / "b.txt").write_text(""),
        ),
        (Source(str(tmp_path / "*.txt")), lambda: write_tables(tmp_path, "c.txt")),
        (Source(str(tmp_path / "images")), lambda: write_images(tmp_path, "images/bus/b.png")),
        (Source(str(tmp_path / "saved")), lambda: stops(3).save_to_disk(tmp_path / "saved")),
    ]:
        before = signature(source)
        assert signature(source) == before
        change()
        assert signature(source) != before
