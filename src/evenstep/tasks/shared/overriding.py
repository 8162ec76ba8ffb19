"""What a task's own methods replace, so that a flag which they pass over isn't ignored in silence."""

from collections.abc import Iterable, Iterator
from types import CodeType

from evenstep.config import Config
from evenstep.tasks.base import Task


def overrides(task: Task, method: str, of: type = Task) -> bool:
    return getattr(type(task), method) is not getattr(of, method)


def ignored_flags(task: Task, flags: Iterable[str]) -> list[str]:
    """Those of `flags` that were set, and that no method of the user's classes names."""
    own = [kind for kind in type(task).__mro__ if not kind.__module__.startswith("evenstep.tasks.shared.")]
    members = [member for kind in own if kind is not Task for member in vars(kind).values()]
    functions = (getattr(member, "fget", getattr(member, "func", member)) for member in members)
    named = {name for one in functions if hasattr(one, "__code__") for name in names_in(one.__code__)}
    return [
        flag for flag in flags if getattr(task.config, flag) != getattr(Config, flag) and flag not in named
    ]


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)
