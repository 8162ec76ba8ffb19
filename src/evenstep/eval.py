"""Evaluate a model, or predict with it: `accelerate launch eval.py --model RUN_DIR [flags]`. See --help."""

from collections.abc import Sequence

from evenstep.distributed.process import clean_exit
from evenstep.flags import read_config
from evenstep.reporting.terminal import show_messages


def main(argv: Sequence[str] | None = None) -> None:
    """A notebook passes the flags as `argv`; the launchers call this with none."""
    with clean_exit():
        show_messages()
        config = read_config("eval", argv)

        # Only now, so that --help and a mistyped flag don't wait for torch.
        from evenstep.distributed.launching import started
        from evenstep.evaluation import evaluate_model

        with started(config) as accelerator:
            show_messages(accelerator.is_main_process)
            evaluate_model(config, accelerator)


if __name__ == "__main__":
    main()
