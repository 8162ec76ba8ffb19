"""What the host does in one step, which is what holds a small model back on a GPU. Beside Trainer's step.

    python -m benchmarks.host_work --data FOLDER

FOLDER is as for benchmarks.speed. Counts don't depend on the machine, so each contender runs once.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.rounds import last_line_of
from benchmarks.start_up import commands

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    print("| Contender | Python calls | Operations |\n|---|---|---|")
    with commands("sst2", parser.parse_args().data) as (theirs, ours):
        native = [ours[0], "--native_dropout", *ours[1:]]
        for name, command in (("Trainer", theirs), ("evenstep", ours), ("with --native_dropout", native)):
            with tempfile.TemporaryDirectory() as output:
                print(f"| {name} | {last_line_of('-m', 'benchmarks.counting', *command, output)} |")
