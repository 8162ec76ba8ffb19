"""What the tasks around a transformers model share: loading it, LoRA and saving it."""

from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import nn

from evenstep.config import Config
from evenstep.errors import UserError
from evenstep.fast.frozen import hold_frozen_in
from evenstep.tasks import BUILT_IN_TASKS, task_class
from evenstep.tasks.base import Task
from evenstep.tasks.shared.model_files import ADAPTED_CONFIG, ModelFiles, explaining_failure


class Pretrained(Task):
    auto_class: ClassVar[str]
    architectures: ClassVar[tuple[str, ...]] = ()
    """Endings of model classes' names. eval.py takes such a model for this task, unless given --task."""

    lora_task_type: ClassVar[str | None] = None
    pipeline_tag: ClassVar[str | None] = None
    always_fits = True  # its weights depend on no state, so that may follow the new data

    @cached_property
    def files(self) -> ModelFiles:
        files = ModelFiles(self.config, self.config.model or self.default_model or "", self.model_commit)
        self.model_commit = files.commit
        return files

    @property
    def source(self) -> str:
        return self.files.source

    @cached_property
    def model_config(self) -> Any:
        return self.files.load_config()

    def head_settings(self) -> dict[str, Any]:
        """What to change in the model's config, such as its labels."""
        return {}

    def build_model(self) -> nn.Module:
        """In float32 whatever the checkpoint's type, since 16-bit weights would round small updates away."""
        if not (self.config.lora or self.files.is_adapter):
            return self.load_model(torch.float32)
        if self.frozen_type == torch.float32:
            return self.with_lora(self.load_model(torch.float32))
        model = self.with_lora(self.load_model("auto"))  # in float32 it might not even fit the host's memory
        hold_frozen_in(self.frozen_type, model)
        return model

    def load_model(self, dtype: torch.dtype | str) -> Any:
        auto, files, config = getattr(transformers, self.auto_class), self.files, self.files.load_config()
        config.update(self.head_settings())
        if hasattr(config, "rescale_every"):  # RWKV would halve weights to evaluate, and we would save those
            config.rescale_every = 0
        if self.config.from_scratch:
            with explaining_failure(files.base):
                return auto.from_config(
                    config, dtype=torch.float32, trust_remote_code=files.trust_remote_code
                )
        model, report = files.load(
            auto,
            files.base,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        self.untrained = [] if files.is_adapter else sorted({name.rpartition(".")[0] for name in new})
        return model

    def with_lora(self, model: Any) -> nn.Module:
        import peft

        if self.files.is_adapter:
            with explaining_failure(self.source):
                return peft.PeftModel.from_pretrained(
                    model, self.source, is_trainable=True, torch_device="cpu"
                )
        lora = peft.LoraConfig(
            task_type=self.lora_task_type,
            r=self.config.lora_r,
            lora_alpha=self.config.lora_alpha,
            target_modules=self.config.lora_target_modules or "all-linear",
            fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in model.modules()),
            modules_to_save=self.untrained or None,  # random layers must be trained and saved whole
        )
        try:
            return peft.get_peft_model(model, lora, revision=self.files.commit)
        except ValueError as error:
            raise UserError(f"LoRA can't adapt {self.source}: {error} Set --lora_target_modules.") from error

    def state_to_save(self) -> dict[str, Any]:
        """Without the labels, which the model's config holds."""
        return {key: value for key, value in self.state.items() if (key, value) not in self.surveyed.items()}

    def save(self, model: Any, folder: Path) -> None:
        if hasattr(model, "peft_config") and self.config.merge_lora:
            model = model.to("cpu", torch.float32).merge_and_unload()  # 16 bits would round the adapters away
        elif hasattr(model, "peft_config"):
            model.config.to_json_file(folder / ADAPTED_CONFIG)
        model.save_pretrained(folder)

    def loading_code(self) -> list[str]:
        trust = ", trust_remote_code=True" * self.config.trust_remote_code
        load = f"transformers.{self.auto_class}.from_pretrained"
        if self.config.merge_lora or not (self.config.lora or self.files.is_adapter):
            return ["import transformers", f"model = {load}(folder{trust})"]
        return [
            "import peft, transformers",
            "adapter = peft.PeftConfig.from_pretrained(folder)",
            f'config = transformers.AutoConfig.from_pretrained(f"{{folder}}/{ADAPTED_CONFIG}"{trust})',
            f"base = {load}(",
            "    adapter.base_model_name_or_path, revision=adapter.revision, config=config,",
            f'    dtype="float32", ignore_mismatched_sizes=True{trust},',
            ")",
            "model = peft.PeftModel.from_pretrained(base, folder)",
        ]

    def restore(self, model: nn.Module, folder: Path) -> None:
        """`build_model` has loaded the weights."""


def without_adapters(model: Any) -> Any:
    """The transformers model inside a peft one. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def infer_task(flags: Config) -> str:
    """The built-in task for a model that evenstep didn't train, by its architecture."""
    config = ModelFiles(flags, str(flags.model)).load_config()
    for name in [*(config.architectures or ()), *["EncoderDecoder"] * config.is_encoder_decoder]:
        for task in BUILT_IN_TASKS:
            if name.endswith(getattr(task_class(task), "architectures", ())):
                return task
    raise UserError(f"{flags.model} has no head that tells its task. Give --task, or train it first.")
