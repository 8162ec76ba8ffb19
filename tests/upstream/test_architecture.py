"""The rules of docs/architecture.md."""

import ast
import graphlib
import re

import pytest

from evenstep.cli.task_classes import BUILT_IN_TASKS, task_class
from tests.support.launch import ROOT

PACKAGE = ROOT / "src/evenstep"
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
} | {name: ROOT / f"{name}.py" for name in ("train", "eval")}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items()}

# A part imports only from the lines below its own.
LAYERS = [
    {"train"},
    {"eval", "__init__"},
    {"engine", "tasks"},
    {"cli", "bases"},
    {"task"},
    {"lib", "samples"},
    {"config"},
    {"lib.context"},
]
ENGINE = ["check", "run_folder", "reporting", "batching", "model", "data", "distributed", "randomness"]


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


def test_imports_run_one_way():
    def part_of(name):
        return name if name in depth else package_of(name)

    depth = {part: number for number, layer in enumerate(LAYERS) for part in layer}
    known = {name for name in FILES if part_of(name) in depth}  # a module of your own may go anywhere
    edges = {(part_of(name), part_of(one)) for name in known for one in OWN[name] & known}
    assert not [(upper, lower) for upper, lower in edges if upper != lower and depth[upper] >= depth[lower]]
    assert not edges & {("engine", "bases"), ("tasks", "cli")}
    assert edges >= {("train", "engine"), ("engine", "cli"), ("tasks", "bases"), ("bases", "task")}


def test_the_engines_parts_import_one_way_too():
    inner = {name: name.split(".")[1] for name in FILES if name.startswith("engine.")}
    edges = {(inner[name], inner[one]) for name in inner for one in OWN[name] & inner.keys()}
    assert edges and not [edge for edge in edges if ENGINE.index(edge[0]) > ENGINE.index(edge[1])]


def test_the_scripts_reach_the_engine_by_its_one_door():
    assert OWN["train"] | OWN["eval"] == {"cli.parsing", "cli.flags", "config", "engine", "eval"}


def test_the_engine_is_passed_the_config():
    """Reading a task's own would also count as the task's reading of that flag."""
    scripts_and_engine = [name for name in FILES if package_of(name) in ("train", "eval", "engine")]
    assert not [
        name for name in scripts_and_engine if re.search(r"(task|backend)\.config", FILES[name].read_text())
    ]


def test_nothing_reads_the_users_code():
    assert importers_of("ast", "dis") == {"lib.readers.values"}  # which reads a list in a cell
    assert not [name for name, path in FILES.items() if re.search("__code__|getsource", path.read_text())]


def test_only_the_migration_knows_of_releases():
    words = re.compile(
        r"1a8dc90|5356fcb|[Ff]ormat.1|rows_version|(earlier|older|first) (release|run)|version 0"
    )
    assert [name for name, path in FILES.items() if words.search(path.read_text())] == ["lib.migration"]


def test_there_is_no_cycle_among_the_files_of_a_package():
    assert len(list(graphlib.TopologicalSorter(OWN).static_order())) == len(FILES)


def test_the_readers_have_one_door():
    inner = {name for name in FILES if name.startswith("lib.readers.")}
    assert {name for name in FILES.keys() - inner if OWN[name] & inner} == {"lib.readers"}


def test_the_benchmarks_use_the_tests_support_and_not_the_other_way_round():
    imported = {one for path in ROOT.glob("tests/**/*.py") for one in imports_of(ast.parse(path.read_text()))}
    assert "pytest" in imported and "benchmarks" not in set(map(package_of, imported))


def test_the_planner_is_pure():
    planner = ["engine.batching.planning", "engine.batching.buckets", "lib.shapes"]
    standard = {"heapq", "math", "bisect", "collections.abc", "dataclasses", "itertools", "typing"}
    assert set().union(*map(IMPORTS.get, planner)) <= standard | {f"evenstep.{name}" for name in planner}


def test_tasks_know_nothing_of_processes():
    aware = importers_of("accelerate", "evenstep.engine", "evenstep.lib.process", "torch.distributed")
    assert not {package_of(name) for name in aware} & {"tasks", "bases", "task"}


def test_collectives_and_backends_stay_in_one_package():
    naming = {name for name, path in FILES.items() if "DistributedType" in path.read_text()}
    aware = naming | importers_of("torch.distributed", "torch_xla")
    assert {name.rpartition(".")[0] for name in aware} == {"engine.distributed"}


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
def test_a_tasks_file_has_its_columns_and_its_loss(task):
    kind = task_class(task)
    assert {"layouts", "forward", "loss"} <= vars(kind).keys()
