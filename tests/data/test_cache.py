import os
import re

import torch

from evenstep.data.cache import cached
from tests.support import faults
from tests.support.jobs import needs
from tests.support.launch import train


def test_one_process_encodes_and_a_second_run_reuses_it_until_something_changes(tiny, tmp_path):
    data = tmp_path / "rows.csv"
    data.write_text("text,label\nsun,a\nrain,b\n,a\nhill,a\n")

    def encoded(name, *flags, processes=1):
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

    assert encoded("first", processes=3) == ["3"]
    assert encoded("again", "--learning_rate", 0.1) == []
    assert encoded("setting", "--max_length", 9) == ["3"]
    before = data.stat()
    data.write_text(data.read_text().replace("rain", "road"))
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert encoded("edited") == ["3"]


def test_a_slice_of_a_tensor_is_stored_without_the_rest():
    whole = torch.randn(500, 300)
    stored = cached(None, lambda summary: (({"x": [row], "column": whole[:2, 0]}, ()) for row in whole))
    assert stored.values.nbytes < 2 * whole.nbytes
    assert torch.equal(stored[7]["x"][0], whole[7]) and torch.equal(stored[7]["column"], whole[:2, 0])
