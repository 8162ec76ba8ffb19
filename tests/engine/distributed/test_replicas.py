import pytest

from evenstep.lib.storage import saved_steps
from tests.support import faults
from tests.support.launch import train


@pytest.mark.parametrize(
    ("by", "hooks", "stops"),
    [(1e-5, [], True), (1e-5, [faults.unlike_devices()], False), (0.01, [faults.unlike_devices()], True)],
    ids=["one kind of device", "rounding between kinds", "more than rounding"],
)
def test_weights_that_differ_between_processes_stop_the_run_unsaved(tiny, tmp_path, by, hooks, stops):
    flags = [*tiny.job("language-model"), "--max_steps", 4, "--save_steps", 2]
    run = train(tmp_path, *flags, processes=2, hooks=[faults.nudge_a_weight(3, by), *hooks])
    assert (run.status, saved_steps(tmp_path / "checkpoints")) == ((1, [2]) if stops else (0, [4, 2]))
    assert (
        run.output.count("at step 4 the processes hold different values of `model.transformer.wte") == stops
    )
