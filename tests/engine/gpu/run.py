"""Test this machine's GPU:  python tests/engine/gpu/run.py [--on cpu] [pytest's flags]

The checkout needn't be installed. Nothing else is imported until the dependencies are known to be there.
"""

import os
import platform
import re
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

try:
    import tomllib
except ImportError:
    sys.exit(f"evenstep needs Python 3.11 or later, and {sys.executable} is {platform.python_version()}.")

ROOT = Path(__file__).resolve().parents[3]


def requirements():
    """By name: the project's dependencies and pytest, as pyproject.toml has them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    tests = by_name(project["optional-dependencies"]["test"])
    return by_name(project["dependencies"]) | {"pytest": tests["pytest"]}


def by_name(lines):
    return {re.match(r"[\w.-]+", line)[0]: line for line in lines}


def fault_of(name, requirement):
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return "missing"
    if find_spec("packaging"):  # it comes with pytest, so a Python without it gets the message anyway
        from packaging.requirements import Requirement

        if not Requirement(requirement).specifier.contains(version, prereleases=True):
            return f"found {version}"
    return None


def check_dependencies():
    faults = {line: fault for name, line in requirements().items() if (fault := fault_of(name, line))}
    if not faults:
        return
    install = f"{shlex.quote(sys.executable)} -m pip install"
    this_machine = f"--python {sys.version_info.major}.{sys.version_info.minor} --arch {platform.machine()}"
    lines = [
        "Error: the GPU tests need these packages:",
        *(f"  {line}: {fault}" for line, fault in faults.items()),
        "\nTo install them:",
        f"  {install} {shlex.join(faults)}",
        "\nWithout a network, run this in a checkout that has one:",
        f"  python tests/engine/gpu/build_wheels.py {this_machine}",
        "Then copy its dist/wheels to this checkout, and run:",
        f"  {install} --no-index -r dist/wheels/requirements.txt",
    ]
    print("\n".join(lines), file=sys.stderr)
    sys.exit(2)


def main():
    check_dependencies()
    os.chdir(ROOT)
    # On PYTHONPATH, so that the processes that the tests launch find evenstep too.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.getenv("PYTHONPATH")]))
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "tests/engine/gpu", *sys.argv[1:]])


if __name__ == "__main__":
    main()
