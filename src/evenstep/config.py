"""The flags that all tasks share. To add one, add a field, and say on it what it affects."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, NamedTuple

from evenstep.lib.context import Context

Affects = Literal["rows", "examples", "training", "length", "scores", "speed", "output"]
"""What a flag changes. That decides how the cache, --resume and eval.py treat it:

rows      which rows are read. --resume compares the rows themselves, so their files may move.
examples  how rows are encoded, or the model is built. The cache is keyed by it; --resume refuses a change.
training  the weights. --resume refuses a change. eval.py has no such flag, unless it says `in_eval`.
length    the number of steps. --resume allows more. Not in eval.py either.
scores    the evaluations. --resume refuses a change only if they choose the best model.
speed     how the device computes. --resume allows a change, and eval.py doesn't take it over from a run.
output    what is logged and saved. --resume allows a change. Not in eval.py either.
"""


class About(NamedTuple):
    """What is known of a flag besides its type and its default."""

    help: str = ""
    least: float | None = None  # a number lies from `least` up to `below`
    below: float | None = None
    among: tuple[str, ...] = ()  # the words that a list may hold
    affects: Affects = "examples"  # the default is always safe
    in_eval: bool = True  # whether eval.py has the flag too
    with_model: bool | None = None  # whether model/ remembers the value; unset, it does for a task's option
    is_model: bool = False  # whether it names a model, and so takes a run or a checkpoint too
    several: bool = False  # whether it takes a value for each evaluation set


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that becomes a flag. `details` are the fields of `About`."""
    details.setdefault("in_eval", details.get("affects") not in ("training", "length", "output"))
    return field(default=default, metadata=About(help, **details)._asdict())


def about(flag: Field) -> About:
    return About(**{key: value for key, value in flag.metadata.items() if key in About._fields})


@dataclass
class JobFlags:
    task: str = option(
        "",
        "A built-in task or file.py:Class. Unset: the default one; in eval.py, the model's.",
        with_model=True,
    )
    model: str | None = option(
        None,
        "A Hub name, a model folder, a run folder or a checkpoint. Unset: the task's default.",
        affects="training",
        in_eval=True,
        is_model=True,
    )
    revision: str | None = option(
        None,
        "The branch, tag or commit of a model on the Hub. Unset: main.",
        affects="training",
        in_eval=True,
    )
    trust_remote_code: bool = option(
        False, "Run the code that comes with the model.", affects="output", in_eval=True
    )
    tokenizer_name: str | None = option(
        None,
        "A Hub name or a folder. Unset: the model's own tokenizer.",
        affects="training",
        in_eval=True,
        is_model=True,
    )
    output_dir: str | None = option(
        None, "The run folder. Unset: a new folder under runs/.", affects="output", in_eval=True
    )
    run_name: str | None = option(
        None, "Names the run in its new folder, the report and the trackers.", affects="output"
    )
    seed: int = option(
        42, "Seeds weights, row order and dropout.", least=0, below=2**32, affects="training", in_eval=True
    )
    from_scratch: bool = option(
        False, "Take the model's architecture and tokenizer, but not its weights.", affects="training"
    )


@dataclass
class DataFlags:
    train_data: str | None = option(
        None, "A file, folder, glob or Hub data set. Unset: the task's bundled sample.", affects="rows"
    )
    eval_data: str | None = option(
        None,
        "Like --train_data, or several, each scored apart. Unset: rows are held out.",
        affects="rows",
        several=True,
    )
    train_targets: str | None = option(
        None, "A file whose line n is the target of line n of --train_data.", affects="rows"
    )
    eval_targets: str | None = option(
        None, "A file whose line n is the target of line n of --eval_data.", affects="rows", several=True
    )
    eval_share: float = option(0.1, "The fraction held out when there is no --eval_data.", least=0, below=1)
    max_train_samples: int | None = option(None, "Train on only the first rows.", least=1, affects="rows")
    max_eval_samples: int | None = option(None, "Evaluate only the first rows.", least=1, affects="scores")
    text_column: str | None = option(None, "The input column: a name, a dotted path or a position from 0.")
    text_pair_column: str | None = option(None, "The second text of a pair.")
    image_column: str | None = option(None, "The image column.")
    label_column: str | None = option(
        None, "The label or target column. Several, joined by commas, give a row several values."
    )
    label_separator: str | None = option(
        None, "What separates several labels in one cell, such as '|'.", with_model=True
    )
    labels: list[str] | None = option(None, "The classes, in order. Unset: from the data or the model.")
    ignore_labels: list[str] | None = option(
        None, "Placeholders for a missing label, such as NA or -1.", with_model=True
    )
    ignore_columns: list[str] | None = option(
        None, "Columns beside a conversation that the model needn't see.", affects="rows"
    )
    problem_type: (
        Literal["single_label_classification", "multi_label_classification", "regression"] | None
    ) = option(None, "Unset: lists are multi-label, fractions are regression, and names are classes.")
    max_length: int | None = option(
        None, "Most tokens in an example. Unset: the model's limit, up to 1,024.", least=2, with_model=True
    )
    streaming: bool = option(False, "Read --train_data as it is needed, with no copy on disk.")
    shuffle_rows: int = option(10_000, "With --streaming, the rows in each shuffled block.", least=1)


@dataclass
class ReadingFlags:
    """Each is worked out from the file; an error names the one to set where a file is ambiguous."""

    data_format: Literal["table", "json", "text", "conll"] | None = option(
        None, "What a text file holds.", affects="rows"
    )
    encoding: str | None = option(None, "The files' encoding, such as utf-8 or cp1251.", affects="rows")
    delimiter: str | None = option(
        None, "comma, semicolon, tab, pipe, or the character itself.", affects="rows"
    )
    quoting: Literal["csv", "none"] | None = option(
        None, "csv: quotes wrap cells. none: quotes are text.", affects="rows"
    )
    header: bool | None = option(None, "Whether a table's first row names its columns.", affects="rows")
    skip_rows: int | None = option(None, "Lines to skip at the top of a table.", least=0, affects="rows")
    sheet: str | None = option(None, "The sheet of an .xlsx file.", affects="rows")
    dataset_config: str | None = option(None, "The configuration of a Hub data set.", affects="rows")
    train_split: str | None = option(None, "The split of --train_data, where it has several.", affects="rows")
    eval_split: str | None = option(None, "The split of --eval_data, where it has several.", affects="rows")


@dataclass
class OptimizingFlags:
    batch_size: int = option(
        8, "Examples in a step, over all processes together.", least=1, affects="training", in_eval=True
    )
    num_train_epochs: float | None = option(
        None, "Passes over the data. Unset: 3, or 1 of a stream.", least=0, affects="length"
    )
    max_steps: int = option(-1, "Steps to train for; -1 leaves it to the epochs.", least=-1, affects="length")
    learning_rate: float = option(5e-5, "The peak learning rate.", least=0, affects="training")
    optim: Literal["adamw", "sgd"] = option("adamw", "The optimizer.", affects="training")
    adam_beta1: float = option(
        0.9, "AdamW's decay of the mean gradient.", least=0, below=1, affects="training"
    )
    adam_beta2: float = option(
        0.999, "AdamW's decay of the mean square.", least=0, below=1, affects="training"
    )
    adam_epsilon: float = option(1e-8, "What AdamW adds to its denominator.", least=0, affects="training")
    weight_decay: float = option(
        0.0, "Applies to matrices, not to biases and norms.", least=0, affects="training"
    )
    warmup_steps: float = option(
        0, "Steps or, below 1, a fraction of all steps.", least=0, affects="training"
    )
    lr_scheduler_type: Literal[
        "linear", "cosine", "polynomial", "inverse_sqrt", "constant", "constant_with_warmup"
    ] = option("linear", "How the learning rate changes.", affects="training")
    max_grad_norm: float = option(
        1.0, "Clip the gradient to this norm; 0 turns clipping off.", least=0, affects="training"
    )
    label_smoothing_factor: float = option(
        0.0,
        "The part of each target that is spread over all classes or tokens.",
        least=0,
        below=1,
        affects="training",
        in_eval=True,
        with_model=True,
    )
    dropout: float | None = option(
        None, "Set every dropout rate. Unset: the model's own.", least=0, below=1, affects="training"
    )
    virtual_devices: int | None = option(
        None,
        "Split each step as for this many devices. Unset: as BatchNorm or a coupled loss needs.",
        least=1,
        affects="training",
        in_eval=True,
    )
    native_dropout: bool = option(
        False,
        "Use torch's own random numbers, which change with the devices.",
        affects="training",
        in_eval=True,
    )
    freeze: list[str] | None = option(
        None, "Don't train parameters whose names start with one of these.", affects="training"
    )
    lora: bool = option(False, "Train low-rank adapters instead of all weights.", affects="training")
    lora_r: int = option(8, "The adapters' rank.", least=1, affects="training")
    lora_alpha: int = option(16, "The adapters' scale is lora_alpha / lora_r.", least=1, affects="training")
    lora_dropout: float = option(0.0, "Dropout on the adapters' input.", least=0, below=1, affects="training")
    lora_target_modules: list[str] | None = option(
        None, "Layers that get adapters. Unset: all linear ones.", affects="training"
    )
    load_in_4bit: bool = option(
        False,
        "Hold the frozen weights in 4 bits; with --lora, that is QLoRA.",
        affects="training",
        in_eval=True,
    )
    load_best_model_at_end: bool = option(
        False, "Save the model that evaluated best, not the last one.", affects="training"
    )
    metric_for_best_model: str = option("loss", "The metric that decides which is best.", affects="training")
    greater_is_better: bool | None = option(
        None, "Needed unless the metric has a well-known name.", affects="training"
    )
    early_stopping_patience: int | None = option(
        None, "Stop after this many evaluations with no new best; keep the best.", least=1, affects="training"
    )


@dataclass
class GeneratingFlags:
    num_beams: int = option(1, "Beams to search; 1 is greedy.", least=1, affects="scores", with_model=True)
    max_new_tokens: int = option(
        128, "Most tokens to generate; 0 for the loss alone.", least=0, affects="scores", with_model=True
    )
    generation_settings: list[str] | None = option(
        None,
        "Changes to the model's own generation config, such as min_length=0.",
        affects="scores",
        with_model=True,
    )
    source_lang: str | None = option(
        None, "The sources' language code, for a multilingual model.", with_model=True
    )
    target_lang: str | None = option(None, "The targets' language code.", with_model=True)


@dataclass
class RunningFlags:
    resume: bool = option(
        False, "Continue the run in --output_dir, or start it if there is none.", affects="output"
    )
    check: bool = option(False, "Look for mistakes in the data and task; train nothing.", affects="output")
    logging_steps: int = option(
        10, "Log every this many steps, and the first and the last.", least=1, affects="output"
    )
    eval_steps: int | None = option(
        None, "Evaluate every this many steps.", least=1, affects="scores", in_eval=False
    )
    eval_strategy: Literal["no", "steps", "epoch"] | None = option(
        None,
        "When to evaluate, besides at the end. Unset: by --eval_steps, or each epoch if the best is kept.",
        affects="scores",
        in_eval=False,
    )
    save_steps: int | None = option(None, "Steps between checkpoints.", least=1, affects="output")
    save_minutes: float = option(10, "Minutes between checkpoints; 0 for never.", least=0, affects="output")
    save_total_limit: int = option(2, "Checkpoints to keep, besides the best one.", least=1, affects="output")
    merge_lora: bool = option(False, "Save a whole model, with the adapters merged in.", affects="output")
    metrics: list[str] | None = option(
        None,
        "More metrics: names, or evaluate modules, as path or name:config.",
        affects="output",
        in_eval=True,
    )
    report_to: list[str] | None = option(
        None, "Accelerate trackers, or none. Unset: tensorboard.", affects="output"
    )


@dataclass
class HardwareFlags:
    """These change how long a run takes. A run may be resumed with other values."""

    mixed_precision: Literal["no", "bf16", "fp16"] | None = option(
        None, "Compute in 16 bits over float32 weights. Unset: what the launcher says.", affects="speed"
    )
    tf32: bool = option(False, "Let GPUs and TPUs round float32 products.", affects="speed")
    max_micro_batch_size: int | None = option(
        None, "Most examples in one forward pass.", least=1, affects="speed"
    )
    gradient_checkpointing: bool = option(
        False, "Recompute activations: less memory, more time.", affects="speed", in_eval=False
    )
    balance: Literal["even", "speed"] = option(
        "even", "speed gives a faster process more of each step.", affects="speed", in_eval=False
    )
    fast_paths: bool = option(
        True, "Skip padding and unused outputs, and decode on a TPU, where that is exact.", affects="speed"
    )
    torch_compile: bool = option(
        False, "Compile the model, and pad to a few fixed shapes.", affects="speed", in_eval=False
    )
    dataloader_num_workers: int | None = option(
        None,
        "Processes that prepare batches ahead. Unset: up to 4, on spare cores.",
        least=0,
        affects="speed",
    )
    ddp_timeout: int = option(1800, "Seconds that a process waits for the others.", least=1, affects="speed")


PATH_FLAGS = ("model", "tokenizer_name", "train_data", "eval_data", "train_targets", "eval_targets")
GROUPS = (JobFlags, DataFlags, ReadingFlags, OptimizingFlags, GeneratingFlags, RunningFlags, HardwareFlags)
SHARED_FLAGS = {flag.name: about(flag) for group in GROUPS for flag in fields(group)}


@dataclass
class Config(
    Context, HardwareFlags, RunningFlags, GeneratingFlags, OptimizingFlags, ReadingFlags, DataFlags, JobFlags
):
    """All flags of one run, flat."""

    @property
    def keeps_best(self) -> bool:
        return self.load_best_model_at_end or self.early_stopping_patience is not None

    @property
    def evaluates(self) -> str:
        """The --eval_strategy in effect."""
        return self.eval_strategy or ("steps" if self.eval_steps else "epoch" if self.keeps_best else "no")

    def evaluates_after(self, step: int, ends_epoch: bool) -> bool:
        if self.evaluates == "steps":
            return step % (self.eval_steps or self.logging_steps) == 0
        return self.evaluates == "epoch" and ends_epoch

    def flat(self, wanted: Callable[[About], object] = lambda flag: True) -> dict[str, Any]:
        """The settings by flag, as config.yaml holds them."""
        shared = {name: getattr(self, name) for name in SHARED_FLAGS if name not in ("resume", "check")}
        for name in self.eval_sets.get("", ()):
            shared[name] = shared[name] and [flags[name] for flags in self.eval_sets.values()]
        values, known = shared | self.options, SHARED_FLAGS | self.about_options
        return {name: value for name, value in values.items() if wanted(known.get(name, About()))}
