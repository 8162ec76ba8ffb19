"""A task's model made ready to train: built, probed, and given an optimizer that covers it."""
