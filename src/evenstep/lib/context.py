"""What a job knows besides its flags. A Config carries it, so that one argument describes the job."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Rules:
    """How a run treats its data where no flag decides. It keeps the rules that it began with.

    Every new run has these. migration.py makes the others.
    """

    strict: bool = True
    """Whether data that is probably not what was meant is refused."""
    holds_out_repeats_together: bool = True
    standardizes_targets: bool = True
    splits_long_chats: bool = True
    trains_template_tokens: bool = True
    takes_vocabulary_from_tokenizer: bool = True

    def to_store(self) -> dict[str, Any]:
        """For run.json."""
        return {}

    def source(self, source: Any, config: Any) -> Any:
        """The `Source` to read in place of this one."""
        return source

    def label(self, label: Any, config: Any) -> Any:
        """A row's label, as a classifier is to take it."""
        return label

    def classes(self, seen: Collection[Any], of_model: list[str] | None, in_order: list[str]) -> list[str]:
        """The classes of the head, if the rules fix them."""
        return []


@dataclass(kw_only=True)
class Context:
    task_class: Any = None
    """What --task names, as it was when the flags were read."""
    options: dict[str, Any] = field(default_factory=dict)
    """The values of the task's `Options`."""
    about_options: dict[str, Any] = field(default_factory=dict)
    trains: bool = True
    """False in eval.py."""
    given: frozenset[str] = frozenset()
    """The flags that the command or its recipe names."""
    inherited: frozenset[str] = frozenset()
    """The flags that were taken from a run folder, and not given this time."""
    settled: frozenset[str] = frozenset()
    """The flags that the model has decided, whatever was given."""
    read_by_task: set[str] = field(default_factory=set)
    """The flags that the task has read so far: see flag_reads.py."""
    precision: str = "no"
    """The mixed precision in effect, from the flag or from the launcher."""
    is_sent_weights: bool = False
    """Under FSDP, on all processes but the main one. Converting a model's files would only waste memory."""
    resumed: dict[str, Any] = field(default_factory=dict)
    """run.json of the run whose checkpoint this job goes on from."""
    trained_on: dict[str, Any] = field(default_factory=dict)
    """The columns of the training data, and what its labels hold. An evaluation file is held to that."""
    eval_sets: dict[str, dict[str, Any]] = field(default_factory=dict)
    """With several, the flags of each, by its name. The first one's is "", and the config holds its flags."""
    current_set: str = ""
    exported: dict[str, str] = field(default_factory=dict)
    """For a flag's value that stands for a checkpoint: the model folder that was made of it."""
    companion: dict[str, Any] = field(default_factory=dict)
    """What the run's frozen companion is made from. A run and its model store it."""
    rules: Rules = Rules()

    def path_of(self, model: str | None) -> str:
        """What to load for the value of --model, or of another flag that names one."""
        return self.exported.get(model or "", model or "")

    @property
    def other_sets(self) -> list[str]:
        """The names of the evaluation sets after the first."""
        return list(self.eval_sets)[1:]

    @contextmanager
    def on_eval_set(self, name: str) -> Iterator[None]:
        """Within it, `eval_data` and `eval_targets` are those of another set."""

        def take(name: str) -> None:
            self.current_set = name
            for flag, value in self.eval_sets[name].items():
                setattr(self, flag, value)

        take(name)
        try:
            yield
        finally:
            take("")

    def settle(self, **flags: Any) -> None:
        for name, value in flags.items():
            setattr(self, name, value)
        self.settled = self.settled.union(flags)
