"""Metrics by name: built-in `evaluate` modules that work offline, and any other that `evaluate` can load."""

from evenstep.metrics.loading import Metric, load_metric

__all__ = ["Metric", "load_metric"]
