"""What tasks build on: TextTask, DatasetTask, labels, LoRA, chat templates and the fast paths."""
