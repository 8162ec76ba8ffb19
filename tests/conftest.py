import os
import shlex
import shutil
import signal
import sys
import tempfile

import pytest

# Before any library reads them. With torch_xla installed, nothing may look for a TPU or pick XLA by itself.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", USE_TORCH_XLA="0")
CACHE = os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="evenstep-cache-")
os.environ["XDG_STATE_HOME"] = CACHE  # where a run is recorded as this user's

# Under nohup, the runs that tests hang up on would ignore it too. Unlike SIG_IGN, a handler isn't inherited.
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda number, frame: None)


def pytest_addoption(parser):
    parser.addoption(
        "--train-flags", help='Run the exactness suite on a job of your own: "--task my.py:Mine"'
    )


def pytest_generate_tests(metafunc):
    if "job" in metafunc.fixturenames:
        from tests.support.jobs import JOBS

        own = metafunc.config.getoption("--train-flags")
        metafunc.parametrize("job", ["own"] if own else JOBS, indirect=True, scope="module")


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a task file adds its folder, which the processes of later tests would inherit."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.jobs import Tiny

    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def job(request, tiny):
    """The flags that name a task, its model and its data."""
    own = request.config.getoption("--train-flags")
    return shlex.split(own) if own else tiny.job(request.param)
