"""Random things that happen to a run. Each ends in the unbroken run's result, or in a clear refusal."""

import os
import random
import re
import shutil
import signal
from functools import cache

import pytest
import torch

from tests.support import faults
from tests.support.jobs import edit, line_job, snapshot
from tests.support.launch import evaluate, train

SEEDS = range(int(os.environ.get("SEQUENCES", 10)))
ACTIONS = ("stop", "kill", "finish", "make_longer", "copy", "move", "change_data", "change_a_flag", "damage")
ACTIONS += ("add_a_file", "evaluate")
FLAGS = ["--batch_size", 4, "--save_steps", 2, "--optim", "adamw", "--learning_rate", 0.3]
# Rows are held out, AdamW overshoots their best slope, and its state must survive too.
BEST = ["--load_best_model_at_end", "--eval_steps", 2]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @cache
    def run(steps, keeps_best):
        folder = tmp_path_factory.mktemp("unbroken")
        return train(folder / "run", *line_job(folder), *FLAGS, *BEST * keeps_best, "--max_steps", steps).ok()

    return run


class Life:
    def __init__(self, root, rng, unbroken):
        self.root, self.rng, self.folder = root, rng, root / "run"
        keeps_best = rng.random() < 0.5
        self.flags = [*line_job(root), *FLAGS, *BEST * keeps_best]
        self.unbroken = lambda steps, best=keeps_best: unbroken(steps, best)
        self.steps, self.model_of = 6, None  # as they are asked for, and as they were when model/ was written
        self.damaged, self.users_files, self.originals = None, set(), {}

    def train(self, *flags, hooks=()):
        """After a refusal that names the damaged file, this does as the message says."""
        run = train(self.folder, *self.flags, "--max_steps", self.steps, *flags, hooks=hooks)
        assert "Traceback" not in run.output, run.output
        if run.status == 2 and self.damaged and str(self.folder / self.damaged) in run.output:
            self.mend()
            return self.train(*flags, hooks=hooks)
        if run.status == 0:
            self.model_of = self.steps
            if self.damaged != "log.jsonl":
                assert [line["step"] for line in run.steps] == list(range(1, self.steps + 1))
        return run

    def mend(self):
        (self.folder / self.damaged).unlink()
        if self.damaged == "run.json":
            shutil.copy(
                max(self.folder.glob("checkpoints/step-*/run.json"), key=os.path.getmtime), self.folder
            )
        self.damaged = None

    def has_work(self):
        return any(self.folder.glob("checkpoints/step-*"))

    def stop(self):
        number = self.rng.choice([signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
        run = self.train(hooks=[faults.signal_in_step(self.rng.randint(self.steps - 3, self.steps), number)])
        assert run.status in (0, 128 + number), run.output

    def kill(self):
        step = self.steps - self.rng.choice([0, 2])
        hook = self.rng.choice([faults.signal_in_step(step, signal.SIGKILL), faults.kill_inside_save(step)])
        run = self.train(hooks=[hook])
        assert run.status in (0, -9), run.output

    def finish(self):
        self.train().ok()

    def make_longer(self):
        self.steps += 4
        self.rng.choice([self.stop, self.kill, self.finish])()

    def copy(self):
        self.originals[self.folder] = snapshot(self.folder)
        self.folder = shutil.copytree(self.folder, self.folder.with_name(f"{self.folder.name}c"))

    def move(self):
        self.folder = self.folder.rename(self.folder.with_name(f"{self.folder.name}m"))

    def change_data(self):
        edit(self.root / "rows.jsonl", '1.003, "y": 2', '1.003, "y": 3')
        if self.has_work():
            self.train().refused("data has changed")
        evaluate(self.root / "refused", "--model", self.folder).refused()
        edit(self.root / "rows.jsonl", '1.003, "y": 3', '1.003, "y": 2')

    def change_a_flag(self):
        flag, value = self.rng.choice([("--seed", 1), ("--batch_size", 3), ("--weight_decay", 0.5)])
        if self.has_work():
            self.train(flag, value).refused(f"{flag} was")

    def damage(self):
        """One file at a time, and never the only checkpoint or the best: those can't be had again."""
        names = ["config.yaml", "log.jsonl", "metrics.json", "model/model.safetensors", "model/evenstep.json"]
        names += ["run.json"] * self.has_work()
        steps = sorted(self.folder.glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
        names += [
            f"checkpoints/{path.name}/__0_0.distcp" for path in steps[1:][-1:] if BEST[0] not in self.flags
        ]
        if not self.damaged:
            name = self.rng.choice([name for name in names if (self.folder / name).exists()])
            content = (self.folder / name).read_bytes()
            (self.folder / name).write_bytes(content[: self.rng.randrange(max(1, len(content) - 2))])
            self.damaged = name

    def add_a_file(self):
        name = self.rng.choice(["notes.txt", "model/LICENSE", "model/README.md", "predictions.csv"])
        path = self.folder / name
        is_new = name in ("notes.txt", "model/LICENSE") and path.parent.exists() and not path.exists()
        if is_new or (path.exists() and path.read_bytes() not in self.users_files):
            path.write_text(f"the user's {self.rng.random()}")
            self.users_files.add(path.read_bytes())

    def evaluate(self):
        run = evaluate(self.root / f"out-{self.rng.random()}", "--model", self.folder)
        if taken := re.search(r"Taking the model from .*step-(\d+)", run.output):  # the run isn't finished
            assert run.ok().metrics == self.unbroken(int(taken[1]), False).metrics
        elif run.status == 0:
            assert run.metrics == self.unbroken(self.model_of).metrics
        elif self.damaged and self.damaged.endswith(".distcp") and "is damaged" in run.output:
            run.refused((self.folder / self.damaged).parent, "give one as --model")
        elif self.damaged and self.damaged in run.output:
            run.refused(self.folder / self.damaged)
        else:
            assert not (self.folder / "model/model.safetensors").exists(), run.output
            run.refused("--resume")
        return run

    def end(self):
        self.finish()
        if self.evaluate().status:
            self.mend()
            self.finish()
        run, reference = self.train().ok(), self.unbroken(self.steps)
        torch.testing.assert_close(run.weights, reference.weights, atol=0, rtol=0)
        assert run.metrics == reference.metrics
        assert self.users_files <= set(snapshot(self.folder).values())
        assert {folder: snapshot(folder) for folder in self.originals} == self.originals


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_life_of_a_run(unbroken, tmp_path, seed):
    life = Life(tmp_path, rng := random.Random(seed), unbroken)
    for action in [rng.choice(ACTIONS[:3]), *rng.sample(ACTIONS * 2, 10)]:
        print(action)
        getattr(life, action)()
    life.end()
