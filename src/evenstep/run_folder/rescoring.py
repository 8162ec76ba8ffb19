"""For eval.py --model RUN: whether the model, the code and the rows are still that run's."""

import logging
from pathlib import Path

from evenstep import storage
from evenstep.config import PATH_FLAGS
from evenstep.data.splits import Split
from evenstep.errors import UserError, listing
from evenstep.migration import is_read_anew, upgraded_summary
from evenstep.run_folder.fingerprints import changed_code, code_fingerprints
from evenstep.run_folder.resuming import described, differences
from evenstep.tasks.base import Task

logger = logging.getLogger(__name__)

HOLDING_OUT = {"seed", "eval_share", "streaming", "shuffle_rows"}


def check_model_of_run(task: Task, precision: str) -> None:
    config, folder = task.config, Path(str(task.config.model))
    if not (summary := upgraded_summary(folder)):
        return
    flags, resume = summary["flags"], storage.resume_command(folder)
    files = {folder / name: checksum for name, checksum in summary["written"].items() if name[:6] == "model/"}
    changed = [file for file in files if not file.is_file() or storage.checksum(file) != files[file]]
    for file in (file for file in changed if file.suffix == ".safetensors"):
        raise UserError(
            f"{file} is missing, or no longer what the run wrote. To write it anew, move it away and run "
            f"{resume}. To evaluate the model as it is, give --model {folder / 'model'}."
        )
    if flags.get("from_scratch") and (folder / "model/adapter_config.json").exists():
        raise UserError(f"These adapters were trained on random weights. Save both: {resume} --merge_lora")
    if not summary["finished"]:
        raise UserError(
            f"{folder} is not finished, and its model/ is from before it was made longer. Finish it with "
            f"{resume}, or give --model {folder / 'model'} to evaluate the earlier model."
        )

    edits = differences(config, flags, ("rows", "examples", "scores"))
    named = [edits[name] for name in edits if name in config.inherited and name not in PATH_FLAGS]
    named += [f"{file} has changed" for file in changed if file.name != "README.md"]
    if "made_from" in summary and (code := changed_code(summary["made_from"], code_fingerprints(task))):
        named.append(f"the code has changed, in {listing(code, 5)}")
    if named:
        logger.warning(f"Since the run, {'; and '.join(named)}.")
    if (trained_in := summary.get("precision", precision)) != precision:
        logger.info(f"For the run's own last digits, add --mixed_precision {trained_in}.")


def check_rows_of_run(task: Task, split: Split) -> None:
    """Held-out rows are drawn again, and any other draw has rows that the model was trained on."""
    config, summary = task.config, upgraded_summary(Path(str(task.config.model)))
    if not summary or (config.eval_data and "eval_data" not in config.inherited):
        return
    before, now = summary["data"].get("evaluation"), split.fingerprint
    if before == now:
        return
    flags = differences(config, summary["flags"], ("rows", "examples"))
    if config.seed != summary["flags"].get("seed"):
        flags["seed"] = f"--seed was {summary['flags'].get('seed')} and is now {config.seed}"
    cause = "; ".join(flags.values()) or "the data has changed"
    change = f"The run was scored on {described(before)}, and these are {described(now)}: {cause}."
    is_same_draw = before and before["rows"] == now["rows"] and not flags.keys() & HOLDING_OUT
    is_read_otherwise = flags.keys() - set(PATH_FLAGS) or is_read_anew(summary, task.rows_version)
    if not (config.eval_data or task.eval_sample or (is_same_draw and is_read_otherwise)):
        raise UserError(
            f"{change} Rows that were trained on would be scored. Restore the data and the flags, or give "
            "--eval_data."
        )
    logger.warning(change)
