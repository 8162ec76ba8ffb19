"""The source files that a task runs on, and the flags that they read."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from evenstep.storage import digest
from evenstep.task_files import PREFIX, neighbours

PACKAGE = Path(__file__).parents[1]
LIBRARIES = {
    PACKAGE.name,
    "torch",
    "transformers",
    "accelerate",
    "datasets",
    "peft",
    *sys.stdlib_module_names,
}
"""These are not the user's code, even where they are installed from a checkout."""

AFTER_ENCODING = {"load", "collate", "build_model", "build_optimizer", "build_scheduler", "forward", "loss"}


def project_files(kind: type) -> list[Path]:
    """The task's files within this package."""
    built_in = [
        file for file in files_of(base.__module__ for base in kind.__mro__) if PACKAGE in file.parents
    ]
    return sorted({*built_in, *PACKAGE.glob("tasks/shared/*.py")})


@cache
def own_files(kind: type) -> list[Path]:
    """A user's task file, then all that it imports, also inside functions, short of installed libraries."""
    modules = [base.__module__ for base in kind.__mro__ if base.__module__.split(".")[0] not in LIBRARIES]
    found = files_of([*modules, *sorted(neighbours if kind.__module__.startswith(PREFIX) else ())])
    for file in found:  # which grows as we go
        found += [one for one in dict.fromkeys(imported_by(file)) if one not in found]
    return found


def files_of(modules: Iterable[str]) -> list[Path]:
    files = (Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in modules)
    return list(dict.fromkeys(file for file in files if file.suffix == ".py" and file.is_file()))


def imported_by(file: Path) -> Iterator[Path]:
    for node in ast.walk(parsed(file)):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".").split(".")
            level = getattr(node, "level", 0)  # of a relative import
            for root in file.parents[level - 1 : level] if level else roots_of(parts[0]):
                for path in (root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
                    yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def roots_of(module: str) -> list[Path]:
    """The folders that a top-level module of the user's is found in."""
    with suppress(ValueError):  # as for __main__
        if module not in LIBRARIES and (spec := find_spec(module)):
            roots = [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]]
            return [root for root in roots if root.name not in ("site-packages", "dist-packages")]
    return []


def parsed(file: Path) -> ast.AST:
    with suppress(SyntaxError):  # a file that is never really imported may hold anything
        return ast.parse(file.read_bytes())
    return ast.parse("")


def source_digest(file: Path) -> str:
    return digest(file.read_bytes().replace(b"\r\n", b"\n"))


def words_before_training(kind: type) -> set[str]:
    """The attributes and strings in the user's code, less those in methods that encoding doesn't call."""

    def words(node: ast.AST, passed_over: set[str]) -> Iterator[str]:
        if isinstance(node, ast.Attribute | ast.Constant):
            yield node.attr if isinstance(node, ast.Attribute) else str(node.value)
        if not (isinstance(node, ast.FunctionDef) and node.name in passed_over):
            for child in ast.iter_child_nodes(node):
                yield from words(child, passed_over)

    trees = list(map(parsed, own_files(kind)))
    uncalled = AFTER_ENCODING - {word for tree in trees for word in words(tree, AFTER_ENCODING)}
    return {word for tree in trees for word in words(tree, uncalled)}
