"""A command for transformers' Trainer: the spellings that run as they are, and what to say of the rest."""

import difflib
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from evenstep.lib.errors import UserError

Flags = dict[str, Any]
"""Values by flag, before they are parsed."""


def is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "1")


SPELLINGS: dict[str, Callable[[Any], Flags]] = {
    "model_name_or_path": lambda name: {"model": name},
    "train_file": lambda path: {"train_data": path},
    "validation_file": lambda path: {"eval_data": path},
    "dataset_name": lambda name: {"train_data": name, "eval_data": name},
    "dataset_config_name": lambda name: {"dataset_config": name},
    "max_seq_length": lambda length: {"max_length": length},
    "bf16": lambda on: {"mixed_precision": "bf16"} if is_true(on) else {},
    "fp16": lambda on: {"mixed_precision": "fp16"} if is_true(on) else {},
    "optim": lambda name: {"optim": "adamw" if name in ("adamw_torch", "adamw_torch_fused") else name},
    "do_train": lambda on: {},
    "do_eval": lambda on: {},
}

# These are refused, and the corrected command has ours in their place.
NEAREST = {
    "evaluation_strategy": "eval_strategy",
    "generation_max_length": "max_new_tokens",
    "generation_num_beams": "num_beams",
    "image_column_name": "image_column",
    "label_column_name": "label_column",
    "max_source_length": "max_length",
    "model_revision": "revision",
    "source_prefix": "prefix",
    "text_column_name": "text_column",
    "train_dir": "train_data",
    "validation_dir": "eval_data",
    "warmup_ratio": "warmup_steps",
}
PER_DEVICE = ("per_device_train_batch_size", "gradient_accumulation_steps")
LEFT_OUT = {
    "deepspeed": "DeepSpeed isn't supported. accelerate_configs/fsdp.yaml shards a model.",
    "do_predict": "Every evaluation writes its predictions. For a test file, run eval.py afterwards.",
    "group_by_length": "Each step is sorted by length already.",
    "logging_dir": "The logs are in the run folder.",
    "logging_strategy": "--logging_steps decides what is logged.",
    "overwrite_output_dir": "A run is never overwritten: give each its own --output_dir.",
    "pad_to_max_length": "Padding is chosen to suit the device.",
    "per_device_eval_batch_size": "Evaluation sizes its own batches; --max_micro_batch_size caps them.",
    "predict_with_generate": "A task that generates always does so, unless --max_new_tokens is 0.",
    "push_to_hub": "Upload the run's model/ folder afterwards, with `hf upload`.",
    "save_strategy": "The last and the best step are always saved; --save_steps adds others.",
    "test_file": "Give it to eval.py afterwards, as --eval_data.",
}


def respell(script: str, flags: Flags, own: Collection[str]) -> Flags:
    """The flags in our words. `own` are the task's options, which keep their meaning."""
    theirs = {name: value for name, value in flags.items() if name in SPELLINGS and name not in own}
    trains = is_true(theirs.get("do_train"))
    if script == "eval" and trains:
        raise UserError("eval.py trains nothing: give this command to train.py, or leave out --do_train.")
    if script == "train" and not trains and theirs.keys() & {"do_train", "do_eval"}:
        raise UserError("Without --do_train, Trainer only evaluates. Add it, or give the command to eval.py.")
    ours: Flags = {}
    origins: dict[str, str] = {}
    for name, value in flags.items():
        meant = SPELLINGS[name](value) if name in theirs else {name: value}
        if name == "dataset_name" and flags.keys() & {"eval_data", "validation_file", "eval_share"}:
            meant.pop("eval_data", None)
        for flag in meant:
            if flag in ours and ours[flag] != meant[flag]:
                raise UserError(f"--{origins[flag]} and --{name} both set --{flag}: leave one out.")
            ours[flag], origins[flag] = meant[flag], name
    return ours


def carry_over(name: str, flags: Flags, usable: Collection[str]) -> tuple[str, Flags]:
    """What to say of a flag that doesn't exist here, and the flags that take its place."""
    if name in PER_DEVICE and "max_steps" in usable:
        advice = (
            "--batch_size is the examples in a step, over all devices (per device x devices x accumulation). "
            "A step is split automatically; --max_micro_batch_size caps one forward pass."
        )
        return advice, global_batch(flags)
    if name == "resume_from_checkpoint" and "resume" in usable:
        return "Use --resume, which finds the newest checkpoint in --output_dir.", {"resume": True}
    if name == "task_name" and not flags.keys() & {"train_data", "eval_data"}:
        data = SPELLINGS["dataset_name"]("nyu-mll/glue") | {"dataset_config": flags[name]}
        return "Name the GLUE data set, and its part with --dataset_config.", data
    if name in LEFT_OUT:
        return LEFT_OUT[name], {}
    if NEAREST.get(name) in usable:
        return f"Use --{NEAREST[name]}.", {NEAREST[name]: flags[name]}
    for near in difflib.get_close_matches(name, usable, n=1, cutoff=0.8):
        return f"There is no such flag. Did you mean --{near}?", {near: flags[name]}
    return "There is no such flag, for this task. See --task NAME --help.", {}


def global_batch(flags: Flags) -> Flags:
    with suppress(TypeError, ValueError):
        size, accumulation = int(flags.get(PER_DEVICE[0], 8)), int(flags.get(PER_DEVICE[1], 1))
        return {"batch_size": size * accumulation * int(os.environ.get("WORLD_SIZE", 1))}
    return {}
