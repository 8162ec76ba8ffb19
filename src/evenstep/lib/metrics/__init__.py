"""Metrics by name: built-in ones that work offline, and any other that `evaluate` can load."""

from evenstep.lib.metrics.by_name import Metric, load_metric, noting_scores, score

__all__ = ["Metric", "load_metric", "noting_scores", "score"]
