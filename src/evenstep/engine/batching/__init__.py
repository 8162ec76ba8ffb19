"""From a global batch to one process's micro-batches."""
