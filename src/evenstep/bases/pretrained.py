"""What the tasks around a transformers model share: loading it, LoRA and saving it."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import nn

from evenstep.bases import four_bits, frozen
from evenstep.bases.added_parts import load_parts, mark_as_loaded, refuse_unfit_parts
from evenstep.bases.heads import (
    fold_scale,
    has_head,
    label_names,
    rearrange_head,
    rows_to_keep,
    scale_head,
)
from evenstep.bases.lora import (
    TASK_TYPES,
    add_adapters,
    load_adapter,
    merged,
    refuse_changed_base,
    without_adapters,
)
from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import Extensions
from evenstep.lib.layers import frozen_type, hold_frozen_in
from evenstep.lib.model_files import ADAPTED_CONFIG, ModelFiles, explaining_failure
from evenstep.lib.source_code import PACKAGE
from evenstep.lib.storage import MODEL_NOTES, read_model_notes
from evenstep.task import Task

logger = logging.getLogger(__name__)

LABEL_SETTINGS = ("id2label", "label2id", "num_labels")


class Pretrained(Task, Extensions):
    """A subclass sets `auto_class`, and what it needs of `Extensions`, such as `default_model`."""

    auto_class: ClassVar[str]
    is_pretrained = True

    def _extensions(self) -> Extensions:
        return self

    @cached_property
    def files(self) -> ModelFiles:
        config, run = self.config, self.config.resumed
        is_runs_model = run and run["flags"].get("model") == config.model  # another is refused later
        commit = run.get("model_commit") if is_runs_model else None
        return ModelFiles(config, config.model or self.default_model or "", commit)

    model_commit: Any = property(lambda self: self.files.commit)
    base_model: Any = property(lambda self: self.files.base)
    lora_task_type: Any = cached_property(lambda self: TASK_TYPES.get(self.auto_class, ""))

    @property
    def frozen_type(self) -> torch.dtype:
        return frozen_type(self.config.precision)

    @property
    def is_quantized(self) -> bool:  # type: ignore[override]
        return self.config.load_in_4bit or four_bits.are_in(self.files)

    @property
    def source(self) -> str:
        return self.files.source

    @cached_property
    def model_config(self) -> Any:
        config = self.load_config()
        if self.files.is_adapter and self.auto_class.endswith("Classification"):
            config.architectures = [self.auto_class]  # its base may have no head, but the adapter has one
        return config

    def load_config(self) -> Any:
        return self.files.load_config()

    def head_settings(self) -> dict[str, Any]:
        """What to change in the model's config, such as its labels."""
        return {}

    def build_model(self) -> nn.Module:
        """In float32 whatever the checkpoint's type, since 16-bit weights would round small updates away."""
        is_adapted = self.config.lora or self.files.is_adapter
        if self.is_quantized and self.config.trains and not is_adapted:
            raise UserError("4-bit weights can't be trained. Add --lora, to train adapters beside them.")
        is_narrow = is_adapted and self.frozen_type != torch.float32  # it might not even fit in float32
        settings, own = self.head_settings(), self.model_config
        names = list(settings.get("id2label", {}).values())
        relabels = names and has_head(own) and not self.config.from_scratch and names != label_names(own)
        as_trained = {key: value for key, value in settings.items() if key not in LABEL_SETTINGS}

        # In the files' own type, transformers maps the weights and reads none.
        dtype: Any = "auto" if is_narrow or self.config.is_sent_weights else torch.float32
        model = self.load_model(dtype, as_trained if relabels else settings)
        if self.files.is_adapter:
            model = self.with_its_adapter(model)
        whole = list(self.untrained)  # with LoRA, layers that the base doesn't have must be saved whole
        if relabels:
            whole.append(self.relabel(without_adapters(model), names))
            model.config.update(settings)
        if mean := settings.get("target_mean"):
            is_trained = has_head(own) and not (self.untrained or self.config.from_scratch)
            layer = scale_head(without_adapters(model), mean, settings["target_std"], is_trained)
            whole += [layer] if layer not in whole else []
        if self.config.lora and not self.files.is_adapter:
            model = add_adapters(model, self.config, whole, self.files.commit, **self.lora_settings(model))
        if is_narrow:
            hold_frozen_in(self.frozen_type, model, is_sent=self.config.is_sent_weights)
        mark_as_loaded(model)
        return model

    def review_model(self, model: nn.Module) -> None:
        if self.config.rules.strict:
            refuse_unfit_parts(model, are_saved=self._has_own_save or not self.config.lora)

    def starting_model(self, model: nn.Module) -> nn.Module:
        """For `build_companion`: the model that the run began from, also in eval.py on the trained one."""
        return frozen.starting_model(self, model)

    def load_frozen(self, name: str) -> Any:
        """For `build_companion`: another model of the task's kind. It takes what --model does."""
        return frozen.load_frozen(self, name)

    def relabel(self, model: Any, names: list[str]) -> str:
        """Give a trained head these classes. Returns its layer's name."""
        old = label_names(self.model_config)
        rows, self.decided["Head"] = rows_to_keep(old, names, were_given=bool(self.config.labels))
        layer = rearrange_head(model, len(old), rows)
        if None in rows and layer not in self.untrained:
            self.untrained = [*self.untrained, layer]
        return layer

    def load_model(self, dtype: torch.dtype | str, settings: dict[str, Any]) -> Any:
        auto, files, config = getattr(transformers, self.auto_class), self.files, self.load_config()
        config.update(settings)
        if hasattr(config, "rescale_every"):  # RWKV would halve weights to evaluate, and we would save those
            config.rescale_every = 0
        if self.config.from_scratch:
            with explaining_failure(files.base):
                return auto.from_config(
                    config, dtype=torch.float32, trust_remote_code=files.trust_remote_code
                )
        model, self.untrained = self.from_files(files, config, dtype, self.config.load_in_4bit)
        return model

    def from_files(
        self, files: ModelFiles, config: Any, dtype: torch.dtype | str, in_4bit: bool
    ) -> tuple[Any, list[str]]:
        """The model without its adapter, and the layers that the files have no weights for."""
        auto, how = getattr(transformers, self.auto_class), {"config": config, "dtype": dtype}
        if is_quantized := in_4bit or four_bits.are_in(files):
            how |= four_bits.loading_settings(auto, config, files)
        model, report = files.load(
            auto, files.base, ignore_mismatched_sizes=True, output_loading_info=True, **how
        )
        new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if is_quantized:
            new |= four_bits.renew_misfits(model)
            four_bits.compute_as_linear(model)
        if self.auto_class == "AutoModel":  # whose pooler only a head would use
            new = {name for name in new if not name.startswith("pooler.")}
        return model, sorted({name.rpartition(".")[0] for name in new})

    def with_its_adapter(self, model: Any) -> Any:
        config, base, stored = self.config, self.files.base, self.files.adapter
        if not config.from_scratch:
            refuse_changed_base(base, read_model_notes(self.source).get("base"), self.source)
        if stored.get("task_type") not in (None, self.lora_task_type):
            raise UserError(
                f"{self.source} is an adapter for another task. Make a whole model of it first: train.py "
                "--resume --merge_lora --output_dir RUN, where RUN is the run that trained it."
            )
        targets = stored.get("target_modules")
        own = {flag: stored.get(flag) for flag in ("lora_alpha", "lora_dropout")}
        own["lora_r"] = stored.get("r")
        own["lora_target_modules"] = (
            sorted({one.rpartition(".")[2] for one in targets}) if isinstance(targets, list) else None
        )
        for flag in own:
            if getattr(config, flag) not in (getattr(Config, flag), own[flag]):
                logger.warning(f"--{flag} does nothing: {self.source} has adapters, which keep their own.")
        config.settle(lora=True, **own)
        self.decided["LoRA"] = (
            "the model's own adapters; to train all weights, merge them first with --merge_lora"
        )
        model = load_adapter(model, self.source, is_trainable=True)
        saved = [
            name for name, part in without_adapters(model).named_modules() if hasattr(part, "modules_to_save")
        ]
        self.untrained = [
            name for name in self.untrained if not f"{name}.".startswith(tuple(f"{one}." for one in saved))
        ]
        adapter = model.peft_config["default"]
        adapter.base_model_name_or_path, adapter.revision = base, self.files.commit
        return model

    def lora_settings(self, model: Any) -> dict[str, Any]:
        return {"task_type": self.lora_task_type or None}

    @property
    def saves_adapter(self) -> bool:  # type: ignore[override]
        """Adapters on random weights are merged, since nothing else would keep those weights."""
        config = self.config
        return (config.lora or self.files.is_adapter) and not (config.merge_lora or config.from_scratch)

    @property
    def saves_without_changes(self) -> bool:  # type: ignore[override]
        """Adapters are merged in place."""
        return not self._has_own_save and (self.saves_adapter or not self.config.lora)

    @property
    def _has_own_save(self) -> bool:
        return not type(self).save.__module__.startswith(f"{PACKAGE.name}.")

    def save(self, model: Any, folder: Path) -> None:
        fold_scale(model)
        if hasattr(model, "peft_config") and not self.saves_adapter:
            model = merged(four_bits.dequantized(model) if self.is_quantized else model)
        inner = without_adapters(model)
        settings = {}
        if inner is not model:
            four_bits.saved_apart(inner.config, self.files, folder).to_json_file(folder / ADAPTED_CONFIG)
            # peft would ask the Hub whether the embedding has grown, and take a failure for a no.
            sizes = {
                getattr(one.get_text_config(), "vocab_size", 0)
                for one in (inner.config, self.files.base_config)
            }
            settings["save_embedding_layers"] = len(sizes) > 1
        if not inner.can_generate():
            model.save_pretrained(folder, **settings)
            return
        # transformers loads generation settings that it refuses to save, such as an idle temperature.
        generation, inner.generation_config = inner.generation_config, transformers.GenerationConfig()
        model.save_pretrained(folder, **settings)
        inner.generation_config = generation
        generation.to_json_file(folder / "generation_config.json")

    def loading_code(self) -> list[str]:
        trust = ", trust_remote_code=True" if self.config.trust_remote_code else ""
        load = f"transformers.{self.auto_class}.from_pretrained"
        if not self.saves_adapter:
            return ["import transformers", f"model = {load}(folder{trust})"]
        base = "adapter.base_model_name_or_path"
        base = f'f"{{folder}}/{{{base}}}"' if Path(self.files.base).is_dir() else base
        reading, arguments = four_bits.loading_code(self.files) if self.is_quantized else ([], [])
        return [
            "import peft, transformers",
            *reading,
            "adapter = peft.PeftConfig.from_pretrained(folder)",
            f'file = transformers.utils.cached_file(folder, "{ADAPTED_CONFIG}")',
            f"config = transformers.AutoConfig.from_pretrained(file{trust})",
            f"base = {load}(",
            f"    {base}, revision=adapter.revision, config=config,",
            f'    dtype="float32", ignore_mismatched_sizes=True{trust},',
            *arguments,
            ")",
            "model = peft.PeftModel.from_pretrained(base, folder)",
        ]

    def restore(self, model: nn.Module, folder: Path) -> None:
        """`build_model` has loaded all weights but those of the modules that a subclass has added."""
        if (folder / MODEL_NOTES).is_file():
            load_parts(model, folder)
