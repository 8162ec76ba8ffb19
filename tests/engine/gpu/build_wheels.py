"""Build the wheels that run.py needs, for a Linux machine that has torch and no network.

    python tests/engine/gpu/build_wheels.py --python 3.12

They go to dist/wheels. The large ones, which most GPU images have, are set aside in dist/large-wheels.
"""

import argparse
import shutil
import subprocess
import sys

from run import ROOT, requirements

SMALL, LARGE = ROOT / "dist/wheels", ROOT / "dist/large-wheels"
LARGEST_SMALL_WHEEL = 6e6  # bytes; numpy, pandas, pyarrow, scipy and their like are larger
SOURCE_ONLY = ("rouge-score", "seqeval")  # pure Python, so a wheel built here suits any machine
NEED_TORCH = ("accelerate", "peft")  # whatever else they need, the other packages need too


def pip(*arguments):
    command = [sys.executable, "-m", "pip", *arguments, "--constraint", ROOT / "constraints.txt"]
    if status := subprocess.call(command):
        sys.exit(status)


def build_wheels(python, arch):
    for folder in (SMALL, LARGE):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    wanted = {name: line for name, line in requirements().items() if name != "torch"}
    # pip matches a platform's name exactly. torch itself needs glibc 2.28, so the machine has at least that.
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    download = ["download", "--dest", SMALL, "--find-links", SMALL, "--only-binary", ":all:"]
    download += ["--python-version", python, *(f"--platform={system}_{arch}" for system in systems)]

    pip("wheel", "--wheel-dir", SMALL, "--no-deps", *SOURCE_ONLY)
    pip(*download, "--no-deps", *NEED_TORCH)
    pip(*download, *(line for name, line in wanted.items() if name not in NEED_TORCH))

    for wheel in list(SMALL.iterdir()):
        if wheel.stat().st_size > LARGEST_SMALL_WHEEL:
            shutil.move(wheel, LARGE)
    # Floors, so that pip keeps each package of the machine's that is new enough.
    (SMALL / "requirements.txt").write_text("\n".join(["--find-links .", *requirements().values(), ""]))


def megabytes(files):
    return f"{sum(file.stat().st_size for file in files) / 1e6:.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", required=True, help="The GPU machine's version, such as 3.12.")
    parser.add_argument("--arch", default="x86_64", choices=["x86_64", "aarch64"], help="Its CPU.")
    build_wheels(**vars(parser.parse_args()))
    print(f"\nCarry dist/wheels, which is {megabytes(SMALL.iterdir())}.")
    print("If the GPU machine lacks any of these, first move them there from dist/large-wheels:")
    for wheel in sorted(LARGE.iterdir()):
        print(f"  {wheel.name.split('-')[0]}, {megabytes([wheel])}")
