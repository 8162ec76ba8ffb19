"""Where a transformers model's files come from: a folder, or one commit on the Hub."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub.utils
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from evenstep.config import Config
from evenstep.lib import hub
from evenstep.lib.errors import UserError, is_out_of_memory
from evenstep.lib.own_runs import private_part
from evenstep.lib.storage import (
    ADAPTER_CONFIG,
    TOKENIZER_FILES,
    model_file,
    model_source,
    read_model_notes,
    refuse_damaged_model,
)
from evenstep.lib.stored_runs import read_summary

# If it were called config.json, transformers would take an adapter's folder for a whole model.
ADAPTED_CONFIG = "adapted_model_config.json"

# transformers takes a file that it fails to get for one that the model doesn't have, and loads without it.
# So these are fetched first, and it finds them in the cache.
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
RARE_VOCABULARIES = ("*tiktoken", "*.tokenizer", "tekken.json", "bpe.codes", "dict.txt", "normalizer.json")
TOKENIZER = ("config.json", *TOKENIZER_FILES, *RARE_VOCABULARIES, "chat_template.jinja", NAMED_TEMPLATES)
SETTINGS = ("config.json", "generation_config.json", "*processor_config.json")
WEIGHTS_BY_PREFERENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class ModelFiles:
    def __init__(self, config: Config, name: str, commit: str | None = None, *, is_main: bool = True) -> None:
        """`commit` is the one that a resumed run began with. --revision is only for the main model."""
        revision = config.revision if is_main else None
        self.source, self.trust_remote_code = model_source(config.path_of(name)), config.trust_remote_code
        if revision and "revision" not in config.inherited and Path(self.source).is_dir():
            raise UserError(f"--revision chooses a version on the Hub, but {name} is a folder. Leave it out.")
        adapter_file = model_file(self.source, ADAPTER_CONFIG, revision)
        if adapter_file and not Path(self.source).exists():  # an adapter is small, so make it a folder
            hub.look_up(name, adapter_file.parent.name).fetch("*", NAMED_TEMPLATES)
            self.source, revision = str(adapter_file.parent), None
        self.is_adapter = adapter_file is not None
        with explaining_failure(self.source):
            adapter = json.loads(adapter_file.read_bytes()) if adapter_file else {}
        self.adapter: dict[str, Any] = adapter
        self.base = find_base(Path(self.source), adapter) if adapter else self.source
        """The whole model: `source` itself, unless that is an adapter."""
        self.on_hub = find_on_hub(self.base, commit or adapter.get("revision") or revision)
        self.commit = self.on_hub.commit if self.on_hub else None

    def pinned(self, name: str) -> dict[str, str]:
        """The commit under this name, if the model is on the Hub."""
        return {name: self.commit} if self.commit and not Path(name).is_absolute() else {}

    def holder_of(self, name: str) -> str:
        """Where to load this file from: the adapter if it has one, and otherwise its base."""
        return self.source if (Path(self.source) / name).exists() else self.base

    def hub_of(self, source: str) -> hub.HubModel | None:
        """None for a folder, which an adapter always is."""
        return self.on_hub if source == self.base else None

    def load(self, auto: Any, source: str, **settings: Any) -> Any:
        """`trust_remote_code` is always given, since transformers would otherwise ask on stdin."""
        on_hub = self.hub_of(source)
        with explaining_failure(source):
            if on_hub and auto.__name__.startswith("AutoModel"):
                on_hub.fetch(*[file for file in WEIGHTS_BY_PREFERENCE if file in on_hub.files][:1])
                # Its search for an adapter ignores the other `local_files_only`, and would retry for 23 s.
                settings["adapter_kwargs"] = {"local_files_only": True}
            settings |= fetched(on_hub, *SETTINGS)
            return auto.from_pretrained(source, trust_remote_code=self.trust_remote_code, **settings)

    @cached_property
    def base_config(self) -> Any:
        return self.load(transformers.AutoConfig, self.base)

    def load_config(self) -> Any:
        config, adapted = copy.deepcopy(self.base_config), Path(self.source) / ADAPTED_CONFIG
        with explaining_failure(self.source):
            return type(config).from_pretrained(adapted) if adapted.is_file() else config

    @property
    def has_tokenizer(self) -> bool:
        source = self.holder_of("tokenizer_config.json")
        return holds(source, self.hub_of(source), *TOKENIZER_FILES)

    def load_tokenizer(self, name: str | None, **settings: Any) -> Any:
        """`name` is --tokenizer_name."""
        source = model_source(name) if name else self.holder_of("tokenizer_config.json")
        on_hub = find_on_hub(source, None) if name else self.hub_of(source)
        settings |= fetched(on_hub, *TOKENIZER) | {"trust_remote_code": self.trust_remote_code}
        has_none = not holds(source, on_hub, *TOKENIZER_FILES)
        # Without files, transformers raises for some models, and makes an empty tokenizer for others.
        with suppress(*[UserError] if has_none else []), explaining_failure(source):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **settings)
            if len(tokenizer) > len(tokenizer.all_special_ids):
                return with_named_templates(tokenizer, on_hub) if on_hub else tokenizer
        raise UserError(
            f"{source} has no tokenizer files. Save them there, or name a tokenizer with --tokenizer_name, "
            "such as openai-community/gpt2."
        )

    def load_generation_config(self) -> Any:
        """Older models keep these settings in config.json."""
        source, name = self.holder_of("generation_config.json"), "generation_config.json"
        old = {"config_file_name": "config.json", "_from_model_config": True}
        on_hub = self.hub_of(source)
        with explaining_failure(source):
            where = fetched(on_hub, *SETTINGS) | ({} if holds(source, on_hub, name) else old)
            return transformers.GenerationConfig.from_pretrained(source, **where)


def find_base(folder: Path, adapter: dict[str, Any]) -> str:
    """A Hub name, or a folder: where the adapter points to, or else where it lay when the run was made."""
    named = adapter.get("base_model_name_or_path") or str(folder)
    if not (named.startswith(".") or Path(named).is_absolute()):
        return named
    recorded = private_part(read_model_notes(str(folder))), read_summary(folder.parent)
    for place in (folder / named, *(record.get("base") for record in recorded), named):
        if place and (Path(place) / "config.json").is_file():
            return str(Path(place).resolve())
    raise UserError(
        f"{folder} is an adapter for {named}, which is gone. Put that back, or write its new place as "
        f"base_model_name_or_path in {folder / ADAPTER_CONFIG}."
    )


def find_on_hub(source: str, revision: str | None) -> hub.HubModel | None:
    """None for a folder."""
    if Path(source).exists():
        return None
    if source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise UserError(f"The model folder {source} doesn't exist. Check --model.")
    return hub.look_up(source, revision)


def holds(source: str, on_hub: hub.HubModel | None, *patterns: str) -> bool:
    return bool(on_hub.fetch(*patterns)) if on_hub else any(any(Path(source).glob(one)) for one in patterns)


def fetched(on_hub: hub.HubModel | None, *patterns: str) -> dict[str, Any]:
    """Fetch these files, and return the arguments with which `from_pretrained` finds them."""
    if not on_hub:
        return {}
    on_hub.fetch(*patterns)
    return {"revision": on_hub.commit, "local_files_only": on_hub.is_offline}


def with_named_templates(tokenizer: Any, on_hub: hub.HubModel) -> Any:
    """transformers leaves them out when it can't list them on the Hub, even if they are in the cache."""
    named = {file.stem: file.read_text(encoding="utf-8") for file in on_hub.fetch(NAMED_TEMPLATES)}
    if named and not isinstance(default := tokenizer.chat_template, dict):
        tokenizer.chat_template = named | ({"default": default} if default else {})
    return tokenizer


@contextmanager
def explaining_failure(source: str) -> Iterator[None]:
    """Turn a failure to load into a UserError, and hide transformers' table of missing weights."""
    transformers.logging.disable_progress_bar()
    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        huggingface_hub.utils.enable_progress_bars()  # but do show the progress of a download
    try:
        with only_errors_logged():
            yield
    except Exception as error:  # each reader of weights and of tokenizers has types of its own
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        refuse_damaged_model(source)
        raise UserError(f"Can't load the model {source}: {cause_and_fix(error, source)}") from error


@contextmanager
def only_errors_logged() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def cause_and_fix(error: Exception, source: str) -> str:
    if isinstance(error.__cause__, HfHubHTTPError | LocalEntryNotFoundError):  # for a shard, or for code
        return hub.explain(error.__cause__, source)
    if "trust_remote_code" in str(error):
        return "it comes with code of its own. Read that, and if you trust it, add --trust_remote_code."
    return f"{hub.first_line(error)}. {hub.USAGE}"
