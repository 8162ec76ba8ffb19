"""Files -> rows -> encoded examples -> global batches."""
