"""The rules of docs/architecture.md."""

import ast
import graphlib
import re
from collections import Counter

import pytest

from evenstep.cli.task_classes import BUILT_IN_TASKS, task_class
from tests.support.launch import ROOT

PACKAGE = ROOT / "src/evenstep"
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
} | {name: ROOT / f"{name}.py" for name in ("train", "eval")}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}

# Each line imports only from the lines below it.
LAYERS = [
    {"train"},
    {"eval", "__init__"},
    {"check"},
    {"run_folder"},
    {"reporting"},
    {"module", "optimizing"},
    {"dependence"},
    {"data", "flags"},
    {"parsing"},
    {"tasks"},
    {"migration"},
    {"readers", "stored_runs", "own_runs"},
    {"distributed", "metrics", "storage", "task_files", "trainer_flags"},
    {"planning", "fast", "config", "errors", "samples"},
    {"layers", "buckets"},
]


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole.removeprefix("evenstep.") in FILES else node.module


IMPORTS = {name: set(imports_of(tree)) for name, tree in TREES.items()}
OWN = {
    name: {one.removeprefix("evenstep.") for one in imported if one.startswith("evenstep.")}
    for name, imported in IMPORTS.items()
}


def package_of(name):
    return name.split(".")[0]


def importers_of(*prefixes):
    return {
        name
        for name, imported in IMPORTS.items()
        if any(f"{one}.".startswith(f"{prefix}.") for one in imported for prefix in prefixes)
    }


def test_each_package_imports_only_from_the_layers_below_it():
    depth = {package: number for number, layer in enumerate(LAYERS) for package in layer}
    edges = {(package_of(name), package_of(one)) for name, imported in OWN.items() for one in imported}
    assert {package_of(name) for name in FILES} <= depth.keys()
    assert not [(upper, lower) for upper, lower in edges if upper != lower and depth[upper] >= depth[lower]]
    assert ("data", "tasks") in edges


def test_there_is_no_cycle_among_the_files_of_a_package():
    assert len(list(graphlib.TopologicalSorter(OWN).static_order())) == len(FILES)


def test_the_readers_have_one_door():
    inner = {name for name in FILES if name.startswith("readers.")}
    assert not [name for name, imported in OWN.items() if package_of(name) != "readers" and imported & inner]


def test_the_benchmarks_use_the_tests_support_and_not_the_other_way_round():
    imported = {one for path in ROOT.glob("tests/**/*.py") for one in imports_of(ast.parse(path.read_text()))}
    assert "pytest" in imported and "benchmarks" not in set(map(package_of, imported))


def test_the_planner_is_pure():
    standard = {"heapq", "math", "bisect", "collections.abc", "dataclasses", "itertools", "typing"}
    assert IMPORTS["planning"] | IMPORTS["buckets"] <= standard | {"evenstep.engine.batching.buckets"}


def test_tasks_know_nothing_of_processes():
    aware = importers_of("accelerate", "evenstep.engine.distributed", "torch.distributed")
    assert not {package_of(name) for name in aware} & {"tasks", "readers", "metrics", "fast"}


def test_collectives_and_backends_stay_in_one_package():
    naming = {name for name, path in FILES.items() if "DistributedType" in path.read_text()}
    assert {package_of(name) for name in naming | importers_of("torch.distributed", "torch_xla")} == {
        "distributed"
    }


def test_nothing_imports_a_built_in_task():
    assert not importers_of(*(f"evenstep.tasks.{path.stem}" for path in BUILT_IN_TASKS.values()))


@pytest.mark.parametrize("script", ["train", "eval"])
def test_the_loops_branch_on_no_task_and_no_backend(script):
    branches = (node for node in ast.walk(TREES[script]) if isinstance(node, ast.If | ast.IfExp | ast.While))
    conditions = "\n".join(ast.unparse(node.test) for node in branches)
    assert not re.search(
        r"backend|task|distributed_type|(?<!virtual_)device|xla|fsdp|cuda", conditions, re.IGNORECASE
    )


def test_the_loops_show_accelerates_calls():
    def calls(script):
        return {ast.unparse(node.func) for node in ast.walk(TREES[script]) if isinstance(node, ast.Call)}

    shown = {
        f"accelerator.{name}" for name in ("prepare", "no_sync", "backward", "gather", "clip_grad_norm_")
    }
    assert shown | {"Accelerator", "torch.optim.AdamW", "optimizer.step", "scheduler.step"} <= calls("train")
    assert {"Accelerator", "accelerator.gather_for_metrics"} <= calls("eval")


@pytest.mark.parametrize("task", BUILT_IN_TASKS)
def test_a_tasks_file_has_its_columns_and_its_loss_and_one_line_of_bases(task):
    kind = task_class(task)
    assert {"layouts", "forward", "loss"} <= vars(kind).keys()
    assert all(len(base.__bases__) <= 1 for base in kind.__mro__)


def test_no_two_files_classes_or_functions_share_a_name():
    defined = [node for tree in TREES.values() for node in tree.body]
    names = [node.name for node in defined if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    counts = Counter(names) + Counter(path.name for path in FILES.values())
    assert {name for name, count in counts.items() if count > 1} == {
        "main",
        "run",
        "run_job",
        "__init__.py",
        "__getattr__",
    }
