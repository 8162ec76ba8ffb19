"""Every flag, with its default and its help text. To add a flag, add a field."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any, Literal


def option(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    below: float | None = None,
    among: tuple[str, ...] = (),
) -> Any:
    """A dataclass field that becomes a flag: a number from `least` up to `below`, or words from `among`."""
    return field(default=default, metadata={"help": help, "least": least, "below": below, "among": among})


@dataclass
class Job:
    task: str = option(
        "text-classification",
        "text-classification, causal-lm, chat, seq2seq, token-classification, image-classification, "
        "or path/to/file.py:Class.",
    )
    model: str | None = option(
        None, "A Hub name, a model folder or a run folder. Unset: the task's small default model."
    )
    output_dir: str | None = option(None, "The run folder. Unset: a new folder under runs/.")
    seed: int = option(42, "Decides new weights, the order of rows and dropout.", least=0, below=2**32)
    from_scratch: bool = option(False, "Take the model's architecture and tokenizer, but not its weights.")


@dataclass
class Data:
    train_data: str | None = option(
        None, "A file, folder, glob or Hub data set. Unset: the task's bundled sample."
    )
    eval_data: str | None = option(
        None, "Like --train_data. Unset: a share of the training rows is held out."
    )
    train_targets: str | None = option(None, "A file whose line n is the target of line n of --train_data.")
    eval_targets: str | None = option(None, "A file whose line n is the target of line n of --eval_data.")
    eval_share: float = option(0.1, "The share held out when there is no --eval_data.", least=0, below=1)
    text_column: str | None = option(None, "The input column: a name, a dotted path or a position from 0.")
    text_pair_column: str | None = option(None, "The second text of a pair.")
    image_column: str | None = option(None, "The image column.")
    label_column: str | None = option(
        None, "The label or target column. Several, joined by commas, give a row several values."
    )
    label_separator: str | None = option(None, "What separates several labels in one cell, such as '|'.")
    labels: list[str] | None = option(None, "The classes, in order. Unset: from the data or the model.")
    problem_type: (
        Literal["single_label_classification", "multi_label_classification", "regression"] | None
    ) = option(None, "Unset: lists are multi-label, fractions are regression, and the rest are classes.")
    max_length: int | None = option(
        None, "Most tokens in an example. Unset: the model's limit, up to 1,024.", least=2
    )
    block_size: int | None = option(None, "causal-lm: join the corpus and cut it into blocks.", least=2)
    image_size: int | None = option(None, "Side of an image in pixels. Unset: the model's own.", least=1)
    augment: list[str] | None = option(
        None, "Random changes to training images: flip, crop.", among=("flip", "crop")
    )
    streaming: bool = option(False, "Read --train_data as it is needed, with no copy on disk.")
    shuffle_rows: int = option(10_000, "With --streaming, the rows in each shuffled block.", least=1)


@dataclass
class Reading:
    """Each is worked out from the file; an error names the one to set where a file is ambiguous."""

    data_format: Literal["table", "json", "text", "conll"] | None = option(None, "What a text file holds.")
    encoding: str | None = option(None, "The files' encoding, such as utf-8 or cp1251.")
    delimiter: str | None = option(None, "comma, semicolon, tab, pipe, or the character itself.")
    quoting: Literal["csv", "none"] | None = option(None, "csv: quotes wrap cells. none: quotes are text.")
    header: bool | None = option(None, "Whether a table's first row names its columns.")
    skip_rows: int | None = option(None, "Lines to pass over at the top of a table.", least=0)
    sheet: str | None = option(None, "The sheet of an .xlsx file.")
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    train_split: str | None = option(None, "The split of --train_data, where it has several.")
    eval_split: str | None = option(None, "The split of --eval_data, where it has several.")


@dataclass
class Optimizing:
    batch_size: int = option(8, "Examples in a step, over all processes together.", least=1)
    num_train_epochs: float | None = option(
        None, "Passes over the data. Unset: 3, or 1 of a stream.", least=0
    )
    max_steps: int = option(-1, "Train for this many steps instead; -1 leaves it to the epochs.", least=-1)
    learning_rate: float = option(5e-5, "The peak learning rate.", least=0)
    optim: Literal["adamw", "sgd"] = option("adamw", "The optimizer.")
    weight_decay: float = option(0.0, "Applies to matrices, not to biases and norms.", least=0)
    warmup_steps: float = option(0, "A number of steps or, below 1, a share of all steps.", least=0)
    lr_scheduler_type: Literal[
        "linear", "cosine", "polynomial", "inverse_sqrt", "constant", "constant_with_warmup"
    ] = option("linear", "How the learning rate changes.")
    max_grad_norm: float = option(1.0, "Clip the gradient to this norm; 0 turns clipping off.", least=0)
    dropout: float | None = option(None, "Set every dropout rate. Unset: the model's own.", least=0, below=1)
    lora: bool = option(False, "Train low-rank adapters instead of all weights.")
    lora_r: int = option(8, "The adapters' rank.", least=1)
    lora_alpha: int = option(16, "The adapters' scale is lora_alpha / lora_r.", least=1)
    lora_target_modules: list[str] | None = option(None, "Layers that get adapters. Unset: all linear ones.")
    load_best_model_at_end: bool = option(False, "Save the model that evaluated best, not the last one.")
    metric_for_best_model: str = option("loss", "The metric that decides which evaluation is best.")
    greater_is_better: bool | None = option(None, "Unset: false for losses and errors, true for the rest.")
    early_stopping_patience: int | None = option(
        None, "Stop after this many evaluations with no new best, and keep the best model.", least=1
    )


@dataclass
class Generating:
    prefix: str = option("", "seq2seq: text put before every source.")
    num_beams: int = option(1, "Beams to search; 1 is greedy.", least=1)
    max_new_tokens: int = option(128, "Most tokens to generate; 0 evaluates the loss alone.", least=0)


@dataclass
class Running:
    resume: bool = option(False, "Continue the run in --output_dir, or start it if there is none.")
    check: bool = option(False, "Look for mistakes in the data and the task, and train nothing.")
    logging_steps: int = option(10, "Log every this many steps, and the first and the last.", least=1)
    eval_steps: int | None = option(None, "Evaluate every this many steps. Unset: at the end.", least=1)
    save_steps: int | None = option(None, "Save a checkpoint every this many steps.", least=1)
    save_minutes: float = option(10, "Save a checkpoint every this many minutes; 0 for never.", least=0)
    save_total_limit: int = option(2, "Checkpoints to keep, besides the best one.", least=1)
    merge_lora: bool = option(False, "Save a whole model with the adapters merged in, not the adapters.")
    metrics: list[str] | None = option(None, "More metrics: names, or paths of evaluate modules.")
    report_to: list[str] | None = option(None, "Accelerate trackers, or none. Unset: tensorboard.")


@dataclass
class Hardware:
    """These change how long a run takes. A run may be resumed with other values."""

    mixed_precision: Literal["no", "bf16", "fp16"] | None = option(
        None, "Compute in 16 bits over float32 weights. Unset: what the launcher says."
    )
    tf32: bool = option(False, "Let NVIDIA GPUs multiply float32 matrices in TF32.")
    max_micro_batch_size: int | None = option(None, "Most examples in one forward pass.", least=1)
    gradient_checkpointing: bool = option(False, "Recompute activations: less memory, more time.")
    balance: Literal["even", "speed"] = option("even", "speed gives a faster process more of each step.")
    fast_paths: bool = option(True, "Skip padding and unused outputs, where a probe finds that exact.")
    torch_compile: bool = option(False, "Compile the model, and pad to a few fixed shapes.")
    dataloader_num_workers: int | None = option(
        None, "Processes that prepare batches ahead. Unset: up to 4, on spare cores.", least=0
    )
    ddp_timeout: int = option(1800, "Seconds that a process waits for the others.", least=1)


GROUPS = (Job, Data, Reading, Optimizing, Generating, Running, Hardware)

EVAL_FLAGS = {
    *("task", "model", "output_dir", "seed", "batch_size", "metrics", "mixed_precision", "tf32"),
    *("max_micro_batch_size", "fast_paths", "dataloader_num_workers", "ddp_timeout"),
    *(flag.name for group in (Data, Reading, Generating) for flag in fields(group)),
} - {"augment"}
"""The flags that eval.py takes too."""


@dataclass
class Config(Hardware, Running, Generating, Optimizing, Reading, Data, Job):
    """All flags of one run, flat."""

    options: dict[str, Any] = field(default_factory=dict)
    """The values of a user's task's own flags."""

    inherited: frozenset[str] = frozenset()
    """The flags that were taken from a run folder, and not given this time."""

    @property
    def keeps_best(self) -> bool:
        return self.load_best_model_at_end or self.early_stopping_patience is not None

    def flat(self, only: Collection[str] | None = None) -> dict[str, Any]:
        """The settings by flag, as config.yaml holds them."""
        names = [
            flag.name for group in GROUPS for flag in fields(group) if flag.name not in ("resume", "check")
        ]
        return {name: getattr(self, name) for name in names if only is None or name in only} | self.options
