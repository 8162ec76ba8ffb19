"""An image -> a class, several classes, or numbers: ResNet, ViT and their kin."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional

# Imported by its whole path, since the short one asks for torchvision in transformers 5.15.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from evenstep.bases.classifying import LABEL, REGRESSION, SINGLE, Classifier
from evenstep.bases.pictures import open_image, refuse_all_dark, refuse_clipped
from evenstep.config import option
from evenstep.lib.errors import UserError
from evenstep.lib.readers import Column, Row, locate_row
from evenstep.task import Batch, Data, Example

IMAGE_NAMES = ("image", "img", "image_path", "file_name", "filename", "path")


class ImageClassification(Classifier):
    @dataclass
    class Options:
        image_size: int | None = option(None, "Side of an image in pixels. Unset: the model's own.", least=1)
        image_white: float | None = option(
            None, "The value of white in images of more than 8 bits. Unset: by their depth.", least=1e-9
        )
        augment: list[str] | None = option(
            None, "Random changes to training images: flip, crop.", among=("flip", "crop"), affects="training"
        )

    layouts = ((Column("image", IMAGE_NAMES, "image", "image_column"), LABEL),)
    sample = "sample:shapes"
    default_model = "microsoft/resnet-50"
    auto_class = "AutoModelForImageClassification"
    architectures = ("ForImageClassification",)
    pipeline_tag = "image-classification"

    def survey(self, rows: Sequence[Row]) -> dict[str, Any]:
        if self.config.rules.strict and not self.options.image_white:
            refuse_all_dark((row["image"], place_of(row)) for row in rows)
        return super().survey(rows)

    @cached_property
    def processor(self) -> Any:
        """The model's own resizing and scaling, so that `pipeline` later sees the same pixels."""
        side, source = self.options.image_size, self.files.holder_of("preprocessor_config.json")
        if Path(source).is_dir() and not (Path(source) / "preprocessor_config.json").exists():
            side = side or getattr(self.model_config, "image_size", 224)
            half = [0.5] * getattr(self.model_config, "num_channels", 3)
            processor = transformers.ViTImageProcessorPil(image_mean=half, image_std=half)
        else:
            processor = self.files.load(AutoImageProcessor, source, backend="pil")
        for setting in ("size", "crop_size"):
            if side and (size := getattr(processor, setting, None)):
                sides = {key: side for key, value in dict(size).items() if value}
                setattr(processor, setting, type(size)(**sides))
        return processor

    def head_settings(self) -> dict[str, Any]:
        own, asked = getattr(self.model_config, "image_size", None), self.options.image_size
        if own and asked and own != asked and hasattr(self.model_config, "patch_size"):
            if not self.config.from_scratch:
                raise UserError(f"{self.source} takes images of {own} pixels only: leave out --image_size.")
            return super().head_settings() | {"image_size": asked}
        return super().head_settings()

    def cache_key(self) -> str:
        return f"{self.head_settings()} {self.length}"

    @cached_property
    def length(self) -> int:
        """For the planner, an image counts as a token for each square of 32 pixels."""
        return max(1, self.pixels(Image.new("RGB", (64, 64)))[0].numel() // 32**2)

    def encode(self, row: Row) -> Example:
        data = {"image": row["image"], "label": self.classes.encode(row), "place": place_of(row)}
        if self.config.rules.strict and not self.options.image_white:
            refuse_clipped(data["image"], data["place"])
        return Example(data, self.length, targets=int("label" in row))

    def load(self, data: Data, rng: np.random.Generator | None) -> Data:
        image = open_image(data["image"], data["place"], self.options.image_white)
        wanted = self.options.augment or ()
        if rng is not None and "flip" in wanted and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        if rng is not None and "crop" in wanted:
            image = random_crop(image, rng)
        return {"inputs": self.pixels(image), "labels": torch.tensor(data["label"])}

    def pixels(self, image: Image.Image) -> Tensor:
        image = image.convert("L" if getattr(self.model_config, "num_channels", 3) == 1 else "RGB")
        # With the channels spelled out, since an image 1 or 3 pixels high would be misread.
        array = np.atleast_3d(np.asarray(image))
        processed = self.processor(array, input_data_format="channels_last", return_tensors="pt")
        return processed["pixel_values"][0]

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(pixel_values=batch["inputs"]).logits

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """One loss for each example. With several labels or numbers, it is their mean."""
        logits, labels = logits.float(), batch["labels"]
        if self.classes.problem == SINGLE:
            smoothing = self.config.label_smoothing_factor
            return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        if self.classes.problem == REGRESSION:
            return self.classes.in_deviations(logits - labels).square().mean(dim=1)
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(dim=1)

    def describe(self, row: Row) -> str:
        return (
            "/".join(row["image"].parts[-2:])
            if isinstance(row["image"], Path)
            else Path(locate_row(row)).name
        )

    def show(self, data: Data) -> str:
        shape = tuple(self.load(data, None)["inputs"].shape)
        return f"{data['place']}, as pixels of shape {shape} -> [[{self.classes.readable(data['label'])}]]"

    def save(self, model: Any, folder: Path) -> None:
        super().save(model, folder)
        self.processor.save_pretrained(folder)

    def loading_code(self) -> list[str]:
        return [
            *super().loading_code(),
            "from transformers.models.auto.image_processing_auto import AutoImageProcessor",
            'processor = AutoImageProcessor.from_pretrained(folder, backend="pil")',
            f'predict = transformers.pipeline("{self.pipeline_tag}", model, image_processor=processor)',
        ]


def place_of(row: Row) -> str:
    return str(row["image"]) if isinstance(row["image"], Path) else locate_row(row)


def random_crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """It keeps 80% to 100% of each side."""
    width, height = (max(1, round(side * rng.uniform(0.8, 1))) for side in image.size)
    left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height))
