"""An image -> a class, several classes, or numbers: ResNet, ViT and their kin."""

import io
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor, nn

from evenstep.data.drawn import DRAWN_SAMPLE
from evenstep.data.examples import Example, place_of
from evenstep.data.layouts import IMAGES
from evenstep.data.source import Row
from evenstep.errors import UserError
from evenstep.tasks.base import Batch, Data
from evenstep.tasks.classifying import Classifier
from evenstep.tasks.pretrained import loading


class ImageClassification(Classifier):
    auto_class = "AutoModelForImageClassification"
    default_model = "microsoft/resnet-50"
    sample = DRAWN_SAMPLE
    layouts = IMAGES

    @cached_property
    def processor(self) -> Any:
        """The model's own resizing and scaling, so that `pipeline` later sees the same pixels."""
        side = self.config.image_size
        if Path(self.source).is_dir() and not (Path(self.source) / "preprocessor_config.json").exists():
            side = side or getattr(self.model_config, "image_size", 224)
            half = [0.5] * getattr(self.model_config, "num_channels", 3)
            processor = transformers.ViTImageProcessorPil(image_mean=half, image_std=half)
        else:
            with loading(self.source):
                processor = transformers.AutoImageProcessor.from_pretrained(self.source, backend="pil")
        for setting in ("size", "crop_size"):
            if side and (size := getattr(processor, setting, None)):
                setattr(
                    processor,
                    setting,
                    type(size)(**{key: side for key, value in dict(size).items() if value}),
                )
        return processor

    def head_settings(self) -> dict[str, Any]:
        own, asked = getattr(self.model_config, "image_size", None), self.config.image_size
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
        data = {"image": row["image"], "label": self.encode_label(row), "place": self.describe(row)}
        return Example(data, self.length, targets=int("label" in row))

    def load(self, data: Data, rng: np.random.Generator | None) -> Data:
        image, wanted = open_image(data), self.config.augment or ()
        if rng is not None and "flip" in wanted and rng.random() < 0.5:
            image = ImageOps.mirror(image)
        if rng is not None and "crop" in wanted:
            image = random_crop(image, rng)
        return {"inputs": self.pixels(image), "labels": torch.tensor(data["label"])}

    def pixels(self, image: Image.Image) -> Tensor:
        image = image.convert("L" if getattr(self.model_config, "num_channels", 3) == 1 else "RGB")
        # With the channels spelled out, since an image 1 or 3 pixels high would be misread.
        array = np.atleast_3d(np.asarray(image))
        return self.processor(array, input_data_format="channels_last", return_tensors="pt")["pixel_values"][
            0
        ]

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(pixel_values=batch["inputs"]).logits

    def describe(self, row: Row) -> str:
        return str(row["image"]) if isinstance(row["image"], Path) else place_of(row)

    def show(self, data: Data) -> str:
        shape = tuple(self.load(data, None)["inputs"].shape)
        return f"{data['place']}, as pixels of shape {shape} -> [[{self.readable(data['label'])}]]"

    def save(self, model: Any, folder: Path) -> None:
        super().save(model, folder)
        self.processor.save_pretrained(folder)


def open_image(data: Data) -> Image.Image:
    source = data["image"]
    try:
        with Image.open(source if isinstance(source, Path) else io.BytesIO(source)) as file:
            image = ImageOps.exif_transpose(file)
            image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Can't read the image {data['place']}: {error}. Replace or remove it.") from error
    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGBA") if "transparency" in image.info else image


def random_crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """From 80% to all of each side."""
    width, height = (max(1, round(side * rng.uniform(0.8, 1))) for side in image.size)
    left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height))
