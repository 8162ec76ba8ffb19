"""The jobs of this copy: each recipe, and each task that has none. Their models are made tiny."""

import re

import pytest
import torch
import transformers
import yaml

from evenstep.bases.pretrained import Pretrained
from evenstep.cli.flags import read_config
from evenstep.cli.task_classes import BUILT_IN_TASKS, DEFAULT_TASK, built_in_class
from evenstep.engine.model.building import make_task
from tests.support.launch import ROOT
from tests.support.tiny_models import SMALL, shrunk

# The tokenizer stays the real one, so the vocabulary and the positions do too.
SIZES = {names: size for names, size in SMALL.items() if not re.search("vocab|_id|index|position", names)}


def find_jobs():
    tasks = {
        path: yaml.safe_load(path.read_bytes()).get("task", DEFAULT_TASK)
        for path in ROOT.glob("recipes/*.yaml")
    }
    jobs = {
        path.stem: ["--config", path]
        for path, task in sorted(tasks.items())
        if task in BUILT_IN_TASKS or (ROOT / task.rpartition(":")[0]).is_file()  # else it was deleted
    }
    others = [task for task in BUILT_IN_TASKS if task not in tasks.values() and built_in_class(task)]
    return jobs | {task: ["--task", task] for task in others}


JOBS = find_jobs()


def shrunk_job(name, folder):
    """The job's flags, with a tiny random model in place of a pretrained one."""
    try:
        config = read_config("train", flags := JOBS[name])
    except ImportError as error:
        if error.name != "evenstep.tasks":
            raise
        pytest.skip(f"{name} derives from a task that was deleted")
    if not (config.train_data or config.task_class.sample):
        pytest.skip(f"{name} has no data: give it a recipe with train_data")
    if not isinstance(task := make_task(config), Pretrained) or task.files.is_adapter:
        return flags
    settings = task.model_config
    changes = shrunk(settings, SIZES)
    values = {key: value for key, value in settings.to_dict().items() if key != "layer_types"}
    values |= {key: values[key] | new if isinstance(new, dict) else new for key, new in changes.items()}
    torch.manual_seed(0)
    auto = getattr(transformers, task.auto_class)
    auto.from_config(type(settings).from_dict(values), dtype=torch.float32).save_pretrained(folder)
    for part in ("tokenizer", "processor"):
        if hasattr(task, part):
            getattr(task, part).save_pretrained(folder)
    others = [f"--{name}={folder}" for name, flag in config.about_options.items() if flag.is_model]
    return [*flags, "--model", folder, *others]
