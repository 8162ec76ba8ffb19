"""What the rest builds on: reading files, metrics, storage and errors. It runs no training."""
