"""The parts of train.py --check."""
