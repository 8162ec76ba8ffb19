"""What the text classifier and the image classifier share. classifying.py has the rules for their labels."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from evenstep.bases.classifying import Classes, fit_classes
from evenstep.bases.pretrained import Pretrained
from evenstep.lib.readers import Row
from evenstep.task import Batch, Prediction


class Classifier(Pretrained):
    @cached_property
    def classes(self) -> Classes:
        return Classes(self.state, self.config, self.model_config)

    metrics: Any = property(lambda self: self.classes.metrics)
    class_names: Any = property(lambda self: self.classes.names)
    report_kind: Any = property(lambda self: self.classes.report_kind)

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        return fit_classes(rows, self.config, self.model_config)

    def head_settings(self) -> dict[str, Any]:
        return self.classes.head_settings()

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        return self.classes.predict(logits)

    def decode(self, row: Row, predicted: list[Any]) -> Prediction:
        return self.classes.decode(row, predicted[0])

    def metric_value(self, value: Any) -> Any:
        return self.classes.metric_value(value)

    def classes_of(self, row: Row) -> list[Any]:
        return self.classes.of_row(row)
