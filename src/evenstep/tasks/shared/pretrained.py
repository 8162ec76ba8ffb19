"""What the tasks around a transformers model share: loading it, LoRA and saving it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub.utils
import torch
import transformers
from torch import nn

from evenstep.errors import UserError
from evenstep.storage import model_source
from evenstep.tasks import BUILT_IN_TASKS, task_class
from evenstep.tasks.base import Task

# If it were called config.json, transformers would take an adapter's folder for a whole model.
ADAPTED_CONFIG = "adapted_model_config.json"


class Pretrained(Task):
    auto_class: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]] = ()
    """Endings of model classes' names. eval.py takes such a model for this task, unless given --task."""

    lora_task_type: ClassVar[str | None] = None
    pipeline_tag: ClassVar[str | None] = None
    always_fits = True  # new data may need other labels than the model has

    @cached_property
    def source(self) -> str:
        return model_source(self.config.model or self.default_model or "")

    @cached_property
    def base_source(self) -> str:
        """The whole model: `source` itself, unless that is an adapter."""
        return adapter_base(self.source) or self.source

    @cached_property
    def model_config(self) -> Any:
        return load_model_config(self.source)

    def head_settings(self) -> dict[str, Any]:
        """What to change in the model's config, such as its labels."""
        return {}

    def build_model(self) -> nn.Module:
        auto, config = getattr(transformers, self.auto_class), load_model_config(self.source)
        config.update(self.head_settings())
        is_adapter = self.base_source != self.source
        with explaining_failure(self.base_source):
            # In float32 whatever the checkpoint's type: 16-bit weights would round small updates away.
            if self.config.from_scratch:
                model = auto.from_config(config, dtype=torch.float32)
            else:
                model, report = auto.from_pretrained(
                    self.base_source,
                    config=config,
                    dtype=torch.float32,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                )
                new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
                self.untrained = [] if is_adapter else sorted({name.rpartition(".")[0] for name in new})
        return self.with_lora(model, is_adapter) if is_adapter or self.config.lora else model

    def with_lora(self, model: Any, is_adapter: bool) -> nn.Module:
        import peft

        if is_adapter:
            with explaining_failure(self.source):
                return peft.PeftModel.from_pretrained(model, self.source, is_trainable=True)
        lora = peft.LoraConfig(
            task_type=self.lora_task_type,
            r=self.config.lora_r,
            lora_alpha=self.config.lora_alpha,
            target_modules=self.config.lora_target_modules or "all-linear",
            fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in model.modules()),
            modules_to_save=self.untrained or None,  # random layers must be trained and saved whole
        )
        try:
            return peft.get_peft_model(model, lora)
        except ValueError as error:
            raise UserError(f"LoRA can't adapt {self.source}: {error} Set --lora_target_modules.") from error

    def state_to_save(self) -> dict[str, Any]:
        in_model_config = ("labels", "problem_type", "lists_are_flags")
        return {key: value for key, value in self.state.items() if key not in in_model_config}

    def save(self, model: Any, folder: Path) -> None:
        if hasattr(model, "peft_config") and self.config.merge_lora:
            model = model.merge_and_unload()
        elif hasattr(model, "peft_config"):
            model.config.to_json_file(folder / ADAPTED_CONFIG)
        model.save_pretrained(folder)

    def restore(self, model: nn.Module, folder: Path) -> None:
        """`build_model` has loaded the weights."""


def adapter_base(source: str) -> str | None:
    adapter = Path(source) / "adapter_config.json"
    return json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.is_file() else None


def load_model_config(source: str) -> Any:
    adapted = Path(source) / ADAPTED_CONFIG
    with explaining_failure(source):
        whole = adapted if adapted.is_file() else adapter_base(source) or source
        return transformers.AutoConfig.from_pretrained(whole)


@contextmanager
def explaining_failure(source: str) -> Iterator[None]:
    """Turn a failure to load into a UserError, and hide transformers' table of missing weights."""
    if not Path(source).exists() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise UserError(f"The model folder {source} doesn't exist. Check --model.")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        huggingface_hub.utils.enable_progress_bars()  # but do show the progress of a download
    try:
        yield
    except (OSError, ValueError, KeyError, ImportError) as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise UserError(
            f"Can't load the model {source}: {cause.rstrip('.')}. --model takes a Hub name, a model folder "
            "or a run folder, with a model that suits --task."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def without_adapters(model: Any) -> Any:
    """The transformers model inside a peft one. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def infer_task(model: str) -> str:
    """The built-in task for a model that evenstep didn't train, by its architecture."""
    config = load_model_config(model_source(model))
    for name in [*(config.architectures or ()), *["EncoderDecoder"] * config.is_encoder_decoder]:
        for task in BUILT_IN_TASKS:
            if name.endswith(getattr(task_class(task), "architectures", ())):
                return task
    raise UserError(f"{model} has no head that tells its task. Give --task, or train it first.")
