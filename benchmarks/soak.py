"""kill -9 at random moments, many inside a save. Every resumed run must reach the unbroken one's weights.

python -m benchmarks.soak [--kills 200] [--seed 0]
"""

import argparse

from tests.support.kills import soak

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    done = soak(**vars(parser.parse_args()))
    print(
        f"{done['kills']} kills, {done['inside a save']} of them inside a save, over {done['runs']} runs "
        "on 1 to 3 processes. Every run reached the unbroken run's weights, bit for bit."
    )
