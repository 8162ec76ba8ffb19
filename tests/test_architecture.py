"""The import rules of docs/architecture.md."""

import ast
import graphlib
import re

from tests.support.launch import ROOT

PACKAGE = ROOT / "src/evenstep"
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path.read_text()
    for path in PACKAGE.rglob("*.py")
}


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield whole if (whole := f"{node.module}.{alias.name}") in SOURCES else node.module


IMPORTS = {name: set(imports_of(source)) for name, source in SOURCES.items()}


def importers_of(*prefixes):
    def matches(name):
        return any(name == prefix or name.startswith(prefix + ".") for prefix in prefixes)

    return {
        name.removeprefix("evenstep.") for name, imported in IMPORTS.items() if any(map(matches, imported))
    }


def test_there_is_no_import_cycle():
    own = {name: imported & SOURCES.keys() for name, imported in IMPORTS.items()}
    assert len(list(graphlib.TopologicalSorter(own).static_order())) == len(SOURCES)


def test_imports_run_from_the_scripts_to_the_loops_to_the_rest():
    assert importers_of("evenstep.train", "evenstep.eval") == set()
    assert importers_of("evenstep.training", "evenstep.check") == {"train"}
    assert importers_of("evenstep.evaluation") == {"eval", "training"}


def test_the_planner_is_pure():
    assert IMPORTS["evenstep.planning"] <= {
        "heapq",
        "math",
        "bisect",
        "collections.abc",
        "dataclasses",
        "itertools",
    }


def test_tasks_and_data_know_nothing_of_processes():
    aware = importers_of("accelerate", "evenstep.distributed", "torch.distributed")
    assert not [name for name in aware if name.startswith(("tasks", "data", "metrics"))]


def test_collectives_and_backends_stay_in_one_package():
    assert all(name.startswith("distributed.") for name in importers_of("torch.distributed", "torch_xla"))
    assert all(
        name.startswith("evenstep.distributed") for name, text in SOURCES.items() if "DistributedType" in text
    )


def test_the_loops_name_no_task_and_no_backend():
    for loop in ("evenstep.training", "evenstep.evaluation"):
        assert {name for name in IMPORTS[loop] if name.startswith("evenstep.tasks")} <= {
            "evenstep.tasks.base"
        }
        assert not re.search(r"xla|fsdp|cuda", SOURCES[loop], re.IGNORECASE)
