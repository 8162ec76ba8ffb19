name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints*.txt
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('recipes/*.yaml') }}
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - run: bash .ci/run

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    env:
      ACCELERATE_USE_CPU: "true"  # the macOS runners report a GPU that they can't always use
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: python -m pip install -c constraints.txt -r requirements.txt
      - name: Train
        run: python train.py --max_steps 2 --output_dir runs/ci
      - name: Resume
        run: python train.py --max_steps 4 --output_dir runs/ci --resume
      - name: Evaluate
        run: python eval.py --model runs/ci --output_dir runs/ci-eval
