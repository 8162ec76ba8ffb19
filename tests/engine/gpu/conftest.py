"""What run.py runs. With --on cpu the same tests run on the CPU, which only shows that they work."""

import os
import platform
from collections import defaultdict
from importlib import metadata

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # before any library reads it
ENVIRONMENT = dict(os.environ)  # before evenstep adds to it


def pytest_addoption(parser):
    parser.addoption("--on", choices=["cuda", "cpu"], default="cuda")


def pytest_sessionstart(session):
    import torch

    if session.config.option.on == "cuda" and not torch.cuda.is_available():
        advice = "To try the tests themselves, add --on cpu (with make, ON=cpu)."
        pytest.exit(f"torch {torch.__version__} finds no GPU. {advice}", 1)


@pytest.fixture(scope="session")
def device(request):
    return request.config.option.on


@pytest.fixture(scope="session")
def original_environment():
    return ENVIRONMENT


@pytest.fixture
def run(device, tmp_path, capsys, monkeypatch):
    """Runs train.py or eval.py in this process, since a process that has used CUDA can't be forked."""
    from tests.support.launch import Result, run_main

    def run(name, *flags, on=device, script="train"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", str(on == "cpu"))
        status = 0
        try:
            run_main(script, *map(str, [*flags, "--output_dir", tmp_path / name]))
        except SystemExit as exit:
            status = exit.code
        result = Result(status, "".join(capsys.readouterr()), tmp_path / name).ok()
        assert f"1 x {name_of(on)}" in result.output
        return result

    return run


def name_of(device):
    import torch

    return torch.cuda.get_device_name() if device == "cuda" else "CPU"


@pytest.fixture(autouse=True)
def row_of_the_table(request):
    """A test's docstring names its row."""
    request.node.user_properties.append(("row", request.function.__doc__.rstrip(".")))


def pytest_terminal_summary(terminalreporter, config):
    rows = defaultdict(list)
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in terminalreporter.stats.get(outcome, ()):
            properties = dict(getattr(report, "user_properties", ()))
            rows[properties.get("row", report.nodeid)].append((outcome, properties.get("figure")))
    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("torch", "accelerate", "transformers")
    )
    lines = [f"\nFor docs/hardware.md:\n\n{name_of(config.option.on)}, on {platform.system()}; {versions}.\n"]
    lines += ["| Check | Result |", "|---|---|"]
    for row, results in sorted(rows.items()):
        outcomes = [outcome for outcome, _ in results]
        counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes))
        lines.append(f"| {row} | {'; '.join([counts, *(figure for _, figure in results if figure)])} |")
    terminalreporter.write_line("\n".join(lines))
