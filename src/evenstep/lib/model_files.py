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

from evenstep.config import Config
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


class ModelFiles:
    def __init__(self, config: Config, name: str, commit: str | None = None, *, is_main: bool = True) -> None:
        """`commit` is the one that a resumed run began with. --revision is only for the main model."""
        revision = config.revision if is_main else None
        self.source, self.trust_remote_code = model_source(config.path_of(name)), config.trust_remote_code
        if revision and "revision" not in config.inherited and Path(self.source).is_dir():
            raise UserError(f"--revision chooses a version on the Hub, but {name} is a folder. Leave it out.")
        adapter_file = model_file(self.source, ADAPTER_CONFIG, revision)
        if adapter_file and not Path(self.source).exists():  # an adapter is small, so make it a folder
            with explaining_failure(name):
                self.source = huggingface_hub.snapshot_download(
                    name, revision=revision, ignore_patterns="*/*"
                )
            revision = None
        self.is_adapter = adapter_file is not None
        with explaining_failure(self.source):
            adapter = json.loads(adapter_file.read_bytes()) if adapter_file else {}
        self.adapter: dict[str, Any] = adapter
        self.base = find_base(Path(self.source), adapter) if adapter else self.source
        """The whole model: `source` itself, unless that is an adapter."""
        self.commit = commit or find_commit(self.base, adapter.get("revision") or revision)

    def pinned(self, name: str) -> dict[str, str]:
        """The commit under this name, if the model is on the Hub."""
        return {name: self.commit} if self.commit and not Path(name).is_absolute() else {}

    def holder_of(self, name: str) -> str:
        """Where to load this file from: the adapter if it has one, and otherwise its base."""
        return self.source if (Path(self.source) / name).exists() else self.base

    def load(self, auto: Any, source: str, **settings: Any) -> Any:
        """`trust_remote_code` is always given, since transformers would otherwise ask on stdin."""
        with explaining_failure(source):
            return auto.from_pretrained(
                source, revision=self.commit, trust_remote_code=self.trust_remote_code, **settings
            )

    @cached_property
    def base_config(self) -> Any:
        return self.load(transformers.AutoConfig, self.base)

    def load_config(self) -> Any:
        config, adapted = copy.deepcopy(self.base_config), Path(self.source) / ADAPTED_CONFIG
        with explaining_failure(self.source):
            return type(config).from_pretrained(adapted) if adapted.is_file() else config

    def load_tokenizer(self, name: str | None, **settings: Any) -> Any:
        """`name` is --tokenizer_name."""
        source = model_source(name) if name else self.holder_of("tokenizer_config.json")
        settings |= {"revision": None if name else self.commit, "trust_remote_code": self.trust_remote_code}
        has_none = Path(source).is_dir() and not any(any(Path(source).glob(one)) for one in TOKENIZER_FILES)
        # Without files, transformers raises for some models, and makes an empty tokenizer for others.
        with suppress(*[UserError] if has_none else []), explaining_failure(source):
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **settings)
            if len(tokenizer) > len(tokenizer.all_special_ids):
                return tokenizer
        raise UserError(
            f"{source} has no tokenizer files. Save them there, or name a tokenizer with --tokenizer_name, "
            "such as openai-community/gpt2."
        )

    def load_generation_config(self) -> Any:
        """Older models keep these settings in config.json."""
        source, name = self.holder_of("generation_config.json"), "generation_config.json"
        old = {"config_file_name": "config.json", "_from_model_config": True}
        where = {} if model_file(source, name, self.commit) else old
        with explaining_failure(source):
            return transformers.GenerationConfig.from_pretrained(source, revision=self.commit, **where)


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


def find_commit(source: str, revision: str | None) -> str | None:
    """What a branch or a tag stands for now. None for a folder."""
    if Path(source).exists():
        return None
    with explaining_failure(source):
        return Path(transformers.utils.cached_file(source, "config.json", revision=revision)).parent.name


@contextmanager
def explaining_failure(source: str) -> Iterator[None]:
    """Turn a failure to load into a UserError, and hide transformers' table of missing weights."""
    if not Path(source).exists() and (source.startswith((".", "/", "~")) or source.count("/") > 1):
        raise UserError(f"The model folder {source} doesn't exist. Check --model.")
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
    text = str(error).strip() or type(error).__name__
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if "gated repo" in text:
        return f"it is gated. Ask for access at https://huggingface.co/{source}, then {log_in}."
    if "trust_remote_code" in text:
        return "it comes with code of its own. Read that, and if you trust it, add --trust_remote_code."
    cause = text.splitlines()[0].rstrip(".")
    if "git identifier" in text:
        return f"{cause}. Check --revision."
    usage = "--model takes a Hub name, a model folder or a run folder, with a model that suits --task."
    return f"{cause}. {usage}" + (f" For a private one, {log_in}." if "private repo" in text else "")
