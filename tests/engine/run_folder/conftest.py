import pytest

from tests.support import faults
from tests.support.jobs import line_job
from tests.support.launch import train


@pytest.fixture
def line(tmp_path):
    return line_job(tmp_path)


@pytest.fixture
def stopped(line, tmp_path):
    assert train(tmp_path / "run", *line, hooks=[faults.signal_in_step(2)]).status == 143
    return tmp_path / "run"


@pytest.fixture
def finished(line, tmp_path):
    return train(tmp_path / "run", *line).ok().folder
