"""Many architectures through train.py, each against the model's own forward on one row at a time.

    python -m benchmarks.zoo [--only WORD]

It compares the first step's loss and gradient norm, and the evaluation loss. Rows have 1 to 150 words.
With dropout on, it compares the step with one of train.py that takes a row at a time.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import transformers

from tests.support.zoo import CASES, TOLERANCE, compare, compare_with_dropout


def randomness_of(output: str) -> str:
    if "virtual device" in output:
        return "virtual devices"
    return "keyed" if "keyed by example" in output else "none"


def main(only: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cases, worst, kinds = [case for case in CASES if only in str(case)], [], defaultdict(set)
    print(
        "| Case | Loss | Gradient norm | Evaluation loss | Dropout: loss | Gradient norm | Random numbers |"
    )
    print("|---" * 7 + "|")
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            errors, _ = compare(case, Path(folder))
            with_dropout, run = compare_with_dropout(case, Path(folder))
        errors += with_dropout
        kinds[randomness := randomness_of(run.output)].add(case.kind)
        print(f"| {case} | {' | '.join(f'{error:.0e}' for error in errors)} | {randomness} |", flush=True)
        worst.append(np.max(errors))
    agree = sum(error <= TOLERANCE for error in worst)
    print(f"\n{agree} of {len(cases)} cases, of {len({case.kind for case in cases})} architectures, agree.")
    print(f"The largest relative error is {np.max(worst):.0e}.")
    print(f"Architectures by random numbers: { {name: len(found) for name, found in kinds.items()} }")
    sys.exit(int(agree < len(cases)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="")
    main(**vars(parser.parse_args()))
