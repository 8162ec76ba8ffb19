import subprocess
import sys

import pytest

from evenstep.lib.errors import UserError
from evenstep.lib.metrics import load_metric

MODULE = """
import datasets
import evaluate
import numpy


class Hits(evaluate.Metric):
    def _info(self):
        row = datasets.Value("int32")
        features = datasets.Features({"predictions": row, "references": row})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        hits = numpy.equal(predictions, references).sum()
        rows = {"seen": len(references), "each": references}
        return {"hits": hits, "rows": rows, "note": "text", "undefined": float("nan")}
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    import evaluate

    monkeypatch.setattr(evaluate.config, "HF_METRICS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    return tmp_path / "cache"


@pytest.fixture
def hits(tmp_path):
    (tmp_path / "hits.py").write_text(MODULE)
    return load_metric(str(tmp_path / "hits.py"))


def test_loading_a_built_in_imports_no_library():
    code = "import sys, evenstep.lib.metrics as m; m.load_metric('bleu'); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"evaluate", "datasets", "sklearn", "scipy", "sacrebleu", "torch"} & set(imported.split())


def test_a_configuration_follows_a_colon(tmp_path):
    (tmp_path / "hits.py").write_text(MODULE.replace('{"hits": hits', "{self.config_name: hits"))
    assert load_metric(f"{tmp_path}/hits.py:mrpc")([1], [1])["mrpc"] == 1


def test_local_module_gives_flat_floats_on_every_call(hits):
    assert hits([1, 2, 3], [1, 2, 0]) == {"hits": 2, "rows_seen": 3}
    result = hits([1], [1])
    assert result == {"hits": 1, "rows_seen": 1}
    assert {type(value) for value in result.values()} == {float}


def test_no_file_is_shared_with_other_jobs(hits, cache):
    hits([1], [1])
    load_metric("accuracy")([1], [1])
    assert cache.exists()
    assert [path for path in cache.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("rows", [(["a"], ["b"]), ([0.9], [0.1])], ids=["texts", "fractions"])
def test_local_module_given_the_wrong_inputs(hits, rows):
    with pytest.raises(UserError, match="The metric .*hits.py cannot score"):
        hits(*rows)
    assert hits([1], [1]) == {"hits": 1, "rows_seen": 1}


@pytest.mark.parametrize("source", [None, "raise RuntimeError('broken')", "x = 1"])
def test_module_that_does_not_load(tmp_path, source):
    path = tmp_path / "mine.py"
    if source:
        path.write_text(source)
    with pytest.raises(UserError, match="Could not load the metric .*mine.py.*accuracy, f1, .*seqeval"):
        load_metric(str(path))


@pytest.mark.parametrize(
    ("name", "predictions", "references"),
    [
        ("bleu", [0, 1], [0, 1]),
        ("rouge", [["O"]], [["O"]]),
        ("accuracy", [1.0, 0.9], [1.0, 0.0]),
        ("accuracy", ["1"], ["1"]),
        ("f1", [[0, 2]], [[0, 1]]),
        ("mse", [[1.0], [1.0, 2.0]], [[1.0], [1.0, 2.0]]),
        ("pearson", [1.0], [None]),
        ("seqeval", ["OO"], ["OO"]),
        ("seqeval", [["O"]], [["O", "O"]]),
    ],
)
def test_built_in_given_the_wrong_inputs(name, predictions, references):
    with pytest.raises(UserError, match=f"The metric {name} cannot score .*: it takes"):
        load_metric(name)(predictions, references)
