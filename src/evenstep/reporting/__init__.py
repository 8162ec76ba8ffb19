"""What a run shows: the terminal, the log, the trackers, the report and the model card."""
