"""Rows -> encoded examples -> global batches -> micro-batches."""
