"""Everything that a run writes down and reads back. It stores; train.py decides what and when."""
