"""Which runs this user made. A folder may be a download, and opening it is no consent to run its code.

Nothing inside a folder can show who made it, so the record lies in the user's home folder. It also keeps
the local paths that a shared `model/` leaves out.
"""

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from evenstep.lib import storage
from evenstep.lib.errors import UserError

Flags = dict[str, Any]


def code_named(flags: Flags) -> Flags:
    """The flags that would run code from outside this project."""
    code = {name: flags[name] for name in ("task", "metrics", "trust_remote_code") if flags.get(name)}
    if ".py:" not in str(code.get("task")):
        code.pop("task", None)
    if "metrics" in code:
        from evenstep.lib.metrics.inputs import INPUTS_OF  # only now, since it imports NumPy

        if isinstance(code["metrics"], list) and set(map(str, code["metrics"])) <= INPUTS_OF.keys():
            del code["metrics"]
    return code


def claim_run(folder: Path, summary: dict[str, Any]) -> None:
    if code_named(summary["flags"]):
        keep_private(run_identity(folder, summary, summary["flags"]), {})


def refuse_others_code(folder: Path, summary: dict[str, Any], stored: Flags, given: Flags) -> None:
    """`stored` are the flags of the run in `folder`, and `given` those of the command."""
    unasked = {name: value for name, value in code_named(stored).items() if name not in given}
    if unasked and not record_of(run_identity(folder, summary, stored)).is_file():
        raise not_asked_for(folder, unasked)


def not_asked_for(folder: object, code: Flags) -> UserError:
    words = []
    for name, value in code.items():
        words += [f"--{name}", *([] if value is True else value if isinstance(value, list) else [value])]
    return UserError(
        f"{folder} names code to run, and there is no record that you made it on this machine. Read that "
        f"code, and if you trust it, add: {shlex.join(map(str, words))}"
    )


def run_identity(folder: Path, summary: dict[str, Any], flags: Flags) -> list[Any]:
    """It includes a trusted model's code, so that copying a run's id to another model gains nothing."""
    patterns = ("model/*.py", "model/*config.json") if flags.get("trust_remote_code") else ()
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    return [summary.get("id"), code_named(flags), flags.get("model"), summary.get("model_commit"), files]


def record_of(public: Any) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return folder / "evenstep" / f"{storage.digest(public)}.json"


def keep_private(public: Any, private: dict[str, Any]) -> None:
    with suppress(OSError):  # without a record, a later command has to name the code itself
        record_of(public).parent.mkdir(parents=True, exist_ok=True)
        storage.write_json(record_of(public), private)


def private_part(notes: dict[str, Any]) -> dict[str, Any]:
    """What was left out of a model's evenstep.json. Empty for someone else's model."""
    return json.loads(record_of(notes).read_bytes()) if record_of(notes).is_file() else {}
