"""What a job shows: its overview in the terminal, its scores, the report and the model card."""
