"""Models on the Hub. The list of a commit's files says which are absent. A request that fails never does."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import constants, errors, utils

from evenstep.lib.errors import UserError

logger = logging.getLogger(__name__)

TIMEOUT = 10
UNANSWERED: dict[str, Exception] = {}
"""By model, so that a run waits for the Hub only once, and then keeps to the cache."""

USAGE = "--model takes a Hub name, a model folder or a run folder, with a model that suits --task."


class NoSuchModel(UserError):
    """The Hub says so, or with HF_HUB_OFFLINE=1 the cache does."""


@dataclass
class HubModel:
    name: str
    commit: str
    files: list[str]
    is_offline: bool

    def fetch(self, *patterns: str) -> list[Path]:
        """All of its files that match, in the cache. As in a shell, * doesn't reach into a subfolder."""
        return [
            self.download(file)
            for file in self.files
            if any(fnmatchcase(file, one) and file.count("/") == one.count("/") for one in patterns)
        ]

    def download(self, file: str) -> Path:
        try:
            path = hf.hf_hub_download(self.name, file, revision=self.commit, local_files_only=self.is_offline)
        except Exception as error:  # the HTTP library and Xet have types of their own
            cause = UNANSWERED.pop(self.name, error)  # forgotten, for a notebook's next try
            raise UserError(f"Can't get {file} of {self.name}: {explain(cause, self.name)}") from error
        return Path(path)


def look_up(name: str, revision: str | None) -> HubModel:
    """The model as the Hub has it now, or else as the cache last saw it."""
    revision, was_unanswered = revision or "main", name in UNANSWERED
    if not was_unanswered:
        try:
            return from_hub(name, revision)
        except errors.HFValidationError as error:
            raise NoSuchModel(f"{name} is neither a folder nor a name on the Hub. {USAGE}") from error
        except errors.RevisionNotFoundError as error:
            raise UserError(f"{name} has no branch, tag or commit {revision}. Check --revision.") from error
        except Exception as error:
            UNANSWERED[name] = error

    failure, warning = UNANSWERED[name], ""
    by_choice = isinstance(failure, errors.OfflineModeIsEnabled)
    if model := from_cache(name, revision):
        if not by_choice:
            warning = f"Using commit {model.commit} of {name} from the cache: {first_line(failure)}."
    elif by_choice and (model := whatever_is_cached(name, revision)):
        warning = (
            f"The cache has no list of the files of {name}. With HF_HUB_OFFLINE=1, any that it lacks, "
            "such as evenstep.json, count as absent. One run with the Hub in reach stores the list."
        )
    else:
        del UNANSWERED[name]
        kind = NoSuchModel if by_choice or is_unknown(failure) else UserError
        raise kind(f"Can't load the model {name}: {explain(failure, name)}") from failure
    if warning and not was_unanswered:
        logger.warning(warning)
    return model


def from_hub(name: str, revision: str) -> HubModel:
    """`hf.model_info` makes the same request, but doesn't try again when the Hub is busy."""
    utils.validate_repo_id(name)
    url = f"{constants.ENDPOINT}/api/models/{name}/revision/{quote(revision, safe='')}"
    answer = utils.http_backoff(
        "GET", url, headers=utils.build_hf_headers(), timeout=TIMEOUT, max_retries=2, retry_on_exceptions=()
    )
    utils.hf_raise_for_status(answer)
    about, cached = answer.json(), from_cache(name, revision)
    if not cached or cached.commit != about["sha"]:
        # Only this call makes the cache keep the list. It is for later runs, so this one can do without.
        configs = ["config.json", "adapter_config.json", "tokenizer_config.json"]  # it warns if none matches
        with suppress(Exception), utils.disable_progress_bars():
            hf.snapshot_download(name, revision=revision, allow_patterns=configs)
    return HubModel(name, about["sha"], [file["rfilename"] for file in about["siblings"]], is_offline=False)


def from_cache(name: str, revision: str) -> HubModel | None:
    try:
        commit = hf.resolve_revision(name, revision=revision, local_files_only=True).resolved
        files = [file.path for file in hf.get_cached_repo_tree(name, revision=commit)]
    except (errors.RevisionResolutionError, errors.CachedRepoTreeNotFoundError):
        return None
    return HubModel(name, commit, files, is_offline=True)


def whatever_is_cached(name: str, revision: str) -> HubModel | None:
    """For a cache without the list, which is how transformers leaves it."""
    try:
        folder = Path(hf.snapshot_download(name, revision=revision, local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    return HubModel(name, folder.name, files, is_offline=True)


def is_unknown(error: BaseException) -> bool:
    """For a model that doesn't exist, the Hub answers 401, as for a private one, and some mirrors 403."""
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)


def explain(error: BaseException, name: str) -> str:
    """The cause of a failed request, and the fix."""
    if isinstance(error, errors.LocalEntryNotFoundError):  # which is also raised for a 429
        error = error.__cause__ or error
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Ask for access at https://huggingface.co/{name}, then {log_in}."
    if is_unknown(error):
        return f"the Hub doesn't have it, or not for you. {USAGE} For a private one, {log_in}."
    if hf.is_offline_mode():
        return "it isn't in the cache. Run once with the Hub in reach, and without HF_HUB_OFFLINE."
    return (
        f"{first_line(error)}. Try again when the Hub answers. If other code has put the whole model "
        "in the cache, set HF_HUB_OFFLINE=1."
    )


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
