import gc
import importlib
import os
import pickle
import re
import shutil
import sys
import time

import pytest
import torch
from PIL import Image

from evenstep.cli.flags import read_config
from evenstep.engine.data.cache import DAYS_KEPT, cached, remove_unused
from evenstep.engine.data.splits import load_splits
from evenstep.engine.model.building import make_task
from evenstep.lib.errors import UserError
from tests.support import faults
from tests.support.checkout import copy_checkout
from tests.support.encoding import encoded
from tests.support.jobs import edit, line_job, needs
from tests.support.launch import Group, shell, train


def test_one_process_encodes_and_a_second_run_reuses_it_until_something_changes(tiny, tmp_path):
    data = tmp_path / "rows.csv"
    data.write_text("text,label\nsun,a\nrain,b\n,a\nhill,a\n")

    def counts(name, *flags, processes=1):
        flags = [
            *("--task", needs("text-classification")),
            "--model",
            tiny.model("bert"),
            "--train_data",
            data,
            "--eval_share",
            0,
            "--max_steps",
            1,
            *flags,
        ]
        run = train(tmp_path / name, *flags, processes=processes, hooks=[faults.print_encoding()]).ok()
        assert run.output.count("empty text or label, on line 4") == 1
        return re.findall(r"encoding (\d+) rows", run.output)

    assert counts("first", processes=3) == ["3"]
    assert counts("again", "--learning_rate", 0.1) == []
    assert counts("setting", "--max_length", 9) == ["3"]
    before = data.stat()
    data.write_text(data.read_text().replace("rain", "road"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert counts("edited") == ["3"]


def test_a_slice_of_a_tensor_is_stored_without_the_rest():
    whole = torch.randn(500, 300)
    stored = cached(None, lambda summary: (({"x": [row], "column": whole[:2, 0]}, ()) for row in whole))
    assert stored.values.content.nbytes < 2 * whole.nbytes
    assert torch.equal(stored[7]["x"][0], whole[7]) and torch.equal(stored[7]["column"], whole[:2, 0])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/evenstep"


def first_input(*flags):
    config = read_config("train", [*flags, "--eval_share", 0, "--resume", "false"])
    return load_splits(make_task(config), config)[0].examples.data[0]["inputs"]


def edit_after_the_import(file, flags):
    importlib.import_module("evenstep.tasks.text_classification")
    edit(file, 'self.clipped(row["text"])', 'row["text"][:3]')
    importlib.import_module("evenstep.train").main(flags)


def test_code_that_is_edited_after_its_import_stores_nothing_for_the_new_code(tiny, tmp_path):
    copy, flags = copy_checkout(tmp_path / "copy"), [*tiny.job("text-classification"), "--max_steps", 1]
    hooks, file = [faults.use_checkout(copy)], copy / "src/evenstep/tasks/text_classification.py"
    old = [*flags, "--output_dir", tmp_path / "old"]
    old = Group(edit_after_the_import, file, old, hooks=hooks, folder=tmp_path / "old").wait().ok()
    new = train(tmp_path / "new", *flags, hooks=hooks).ok()
    assert new.steps[0]["tokens"] == 3 * 8 < old.steps[0]["tokens"]  # one token and two special ones


def test_a_helper_that_is_edited_after_its_import_stores_nothing_for_the_new_code(tmp_path, monkeypatch):
    flags = line_job(tmp_path)
    edit(tmp_path / "line.py", 'float(row["x"])', '__import__("scales").SCALE')
    (tmp_path / "scales.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    importlib.import_module("scales")
    (tmp_path / "scales.py").write_text("SCALE = 20")
    before = first_input(*flags)
    del sys.modules["scales"]  # as after a restart
    after = first_input(*flags)
    del sys.modules["scales"]
    assert (before, after) == ([1], [20])


@pytest.mark.parametrize("where", ["at the top", "in encode"])
def test_an_edit_of_what_a_task_imports_makes_new_examples(tmp_path, where):
    flags, statement = line_job(tmp_path), "from helpers.clean import SCALE"
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/clean.py").write_text("from .numbers import SCALE\n")
    edit(tmp_path / "line.py", 'float(row["x"])', 'SCALE * float(row["x"])')
    before = "import torch\n" if where == "at the top" else "return Example"
    edit(tmp_path / "line.py", before, f"{statement}; {before}")
    losses = []
    for scale in (1, 10):
        (tmp_path / "helpers/numbers.py").write_text(f"SCALE = {scale}\n")
        losses.append(train(tmp_path / f"run-{scale}", *flags, "--max_steps", 1).ok().steps[0]["grad_norm"])
    assert losses[1] == pytest.approx(10 * losses[0])


def test_a_sweep_of_ones_own_task_shares_an_entry_unless_encoding_reads_the_flag(cache, tmp_path):
    flags = line_job(tmp_path)
    optimizer = "    def build_optimizer(self, model):\n        return self.config.learning_rate\n\n"
    edit(tmp_path / "line.py", "    def loss(", f"{optimizer}    def loss(")
    edit(tmp_path / "line.py", 'float(row["x"])', 'self.config.seed * float(row["x"])')
    assert [first_input(*flags, "--learning_rate", rate) for rate in (1, 2)] == [[42], [42]]
    assert len(list(cache.glob("*.entry"))) == 2  # the rows and the examples
    assert first_input(*flags, "--seed", 7) == [7]


def test_images_that_are_renamed_or_copied_are_read_where_they_are_now(tiny, tmp_path):
    def images(data):
        split = encoded("image-classification", tiny.model("vit"), data).split
        return [example["image"].relative_to(tmp_path).as_posix() for example in split.examples.data]

    for label in "ab":
        (tmp_path / "v1" / label).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "v1" / label / "1.png")
    assert images(tmp_path / "v1") == ["v1/a/1.png", "v1/b/1.png"]
    (tmp_path / "v1/b/1.png").rename(tmp_path / "v1/b/01.png")
    assert images(tmp_path / "v1") == ["v1/a/1.png", "v1/b/01.png"]
    shutil.copytree(tmp_path / "v1", tmp_path / "kept")
    for name in ("v1", "kept"):
        (tmp_path / "table.csv").write_text(f"image,label\n{name}/a/1.png,a\n{name}/b/01.png,b\n")
        assert images(tmp_path / "table.csv") == [f"{name}/a/1.png", f"{name}/b/01.png"]


def test_any_setting_of_the_tokenizer_makes_new_examples(tiny, tmp_path):
    model, data = shutil.copytree(tiny.model("bert"), tmp_path / "bert"), tiny.data("text-classification", 3)
    assert "token_type_ids" in encoded("text-classification", model, data).split.examples.data[0]
    edit(model / "tokenizer_config.json", '"token_type_ids",', "")
    assert "token_type_ids" not in encoded("text-classification", model, data).split.examples.data[0]


def numbers(key):
    return cached(key, lambda summary: ((str(number) * 50, ()) for number in range(1000)))


@pytest.mark.parametrize("suffix", ["entry", "json"])
def test_a_damaged_entry_is_made_again(cache, suffix):
    whole = list(numbers("a"))
    with (cache / f"a.{suffix}").open("r+b") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        file.write(bytes(4096))
    assert list(numbers("a")) == whole


def test_entries_that_are_long_unused_are_removed_unless_they_are_held(cache):
    held = [numbers(key) for key in ("held", "old", "used", "recent")][0][:5]
    gc.collect()
    (cache / ".partial-killed.entry").touch()
    for path in cache.iterdir():
        days = DAYS_KEPT + (-1 if path.stem == "recent" else 1)
        os.utime(path, (time.time() - days * 86400,) * 2)
    numbers("used")
    remove_unused()
    assert {path.stem for path in cache.iterdir()} == {"held", "used", "recent"} and len(held) == 5


def test_only_the_caches_own_files_are_removed(cache):
    (cache / "src").mkdir(parents=True)  # a checkout has the same name as the cache's folder
    for name in ("train.py", "old.arrow", "old.json", ".partial-killed.json"):
        (cache / name).touch()
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    remove_unused()
    assert {path.name for path in cache.iterdir()} == {"src", "train.py"}


def test_a_cache_that_cannot_be_made_names_its_variable(cache):
    cache.parent.write_text("a file")
    with pytest.raises(UserError, match="Set HF_DATASETS_CACHE"):
        numbers("a")


@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_entry_keeps_its_values_and_numbers_also_when_it_is_sent_to_a_worker(count):
    stored = cached(None, lambda summary: (("x" * n, (n, -(2**31))) for n in range(count)))
    for one in (stored, pickle.loads(pickle.dumps(stored))):
        assert list(one) == ["x" * n for n in range(count)]
        assert one.numbers.tolist() == [[n, -(2**31)] for n in range(count)]


def test_training_imports_no_table_library_and_still_uses_the_cache_of_datasets(tmp_path):
    code = """if True:
        import os, sys
        del os.environ["HF_DATASETS_CACHE"]
        from evenstep.train import main
        main(sys.argv[1:])
        assert not {"datasets", "pandas", "pyarrow"} & sys.modules.keys()
        from evenstep.lib.metrics import score
        assert score(["accuracy"], [0, 1], [0, 0]) == {"accuracy": 0.5} and "datasets" not in sys.modules
        import datasets
        assert any(datasets.config.HF_DATASETS_CACHE.glob("evenstep/*.entry"))
    """
    flags = [*line_job(tmp_path), "--eval_share", 0, "--output_dir", tmp_path / "run"]
    shell(sys.executable, "-c", code, *flags, env={"HF_HOME": str(tmp_path / "home")}).ok()
