import shutil
import zipfile

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, features

from evenstep.errors import UserError
from evenstep.flags import read_config
from tests.support.encoding import encoded, saved
from tests.support.jobs import SHAPE
from tests.support.launch import train


@pytest.mark.parametrize("processes", [1, 3])
def test_a_resnet_trains_when_a_batch_or_a_process_has_one_row(tiny, tmp_path, processes):
    flags = [
        *tiny.job("image-classification"),
        "--model",
        tiny.model("resnet"),
        "--image_size",
        28,
        "--batch_size",
        5,
    ]
    run = train(tmp_path, *flags, "--logging_steps", 1, processes=processes).ok()
    assert [line["examples"] for line in run.steps[:3]] == [5, 5, 1]
    assert all(0 < line["grad_norm"] < 1e4 for line in run.steps)
    images = sorted(map(str, tiny.data("image-classification", 7, 1).rglob("*.png")))
    classify = transformers.pipeline("image-classification", tmp_path / "model", device="cpu")
    for line, scores in zip(run.predictions, classify(images), strict=True):
        score = next(one["score"] for one in scores if one["label"] == line["label"])
        assert line["loss"] == pytest.approx(-torch.tensor(score).log().item(), rel=1e-4)


def test_a_broken_image_is_named(tiny, tmp_path):
    images = shutil.copytree(tiny.data("image-classification", 11), tmp_path / "images")
    (images / "red/2.png").write_bytes(b"not a picture")
    train(tmp_path / "run", *tiny.job("image-classification"), "--train_data", images).refused("red/2.png")


def test_an_unknown_augmentation_is_named():
    with pytest.raises(UserError, match="flip and crop"):
        read_config("train", ["--augment", "blur"])


RAMP = np.tile(np.linspace(0, 1, 16), (16, 1))
GREY = Image.fromarray((RAMP * 255).round().astype(np.uint8))


def in_folders(tiny, folder, images, *flags):
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    return encoded("image-classification", tiny.model("vit"), folder, *flags)


def test_every_depth_and_transparency_gives_the_picture_that_a_viewer_shows(tiny, tmp_path):
    ink = Image.merge("RGBA", [Image.new("L", GREY.size)] * 3 + [GREY.point(lambda value: 255 - value)])
    images = {
        "a/8.png": GREY,
        "b/16.png": Image.fromarray((RAMP * 65535).astype(np.uint16)),
        "b/16.pgm": Image.fromarray((RAMP * 65535).astype(np.int32)),
        "b/unit.tif": Image.fromarray(RAMP.astype(np.float32)),
        "b/255.tif": Image.fromarray(RAMP.astype(np.float32) * 255),
        "b/ink.png": ink,
        "b/grey-ink.png": ink.convert("LA"),
    }
    result = in_folders(tiny, tmp_path, images)
    plain, *others = (result.task.load(data, None)["inputs"] for data in result.split.examples.data)
    assert len(others) == 6 and not result.warnings
    for pixels in others:
        torch.testing.assert_close(pixels, plain, atol=0.01, rtol=0)
    twelve_bits = {"b/12.png": Image.fromarray((RAMP * 4095).astype(np.uint16))}
    assert "12.png runs from 0 to 4095" in in_folders(tiny, tmp_path, twelve_bits).warnings


def test_whatever_pillow_opens_is_read_and_the_rest_is_counted(tiny, tmp_path):
    names = ["a/0.JPG", "a/1.jfif", "b/2.tga", *["b/3.avif"] * ("avif" in features.get_supported())]
    assert len(in_folders(tiny, tmp_path, dict.fromkeys(names, GREY)).split.rows) == len(names)
    (tmp_path / "b/4.heic").write_bytes(b"")
    assert "1 file(s) that Pillow doesn't open: `b/4.heic`" in in_folders(tiny, tmp_path, {}).warnings


def test_folders_of_class_folders_are_splits(tiny, tmp_path):
    names = [f"{name}.png" for name in ("training_set/a/0", "training_set/b/0", "test_set/a/0")]
    assert in_folders(tiny, tmp_path / "splits", dict.fromkeys(names, GREY)).classes == [["a"], ["b"]]
    trains = in_folders(
        tiny, tmp_path / "trains", dict.fromkeys(["fast_train/0.png", "test_tube/0.png"], GREY)
    )
    assert trains.classes == [["fast_train"], ["test_tube"]]
    parts = in_folders(tiny, tmp_path / "parts", dict.fromkeys(["may/a/0.png", "june/a/0.png"], GREY))
    assert "--train_split" in parts.warnings


def test_a_data_sets_images_may_lie_in_an_archive(tiny, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive, archive.open("0.png", "w") as file:
        GREY.save(file, "png")
    image = {"bytes": None, "path": f"zip://0.png::{tmp_path}/all.zip"}
    datasets.Dataset.from_dict({"image": [image] * 2, "label": ["a", "b"]}).save_to_disk(tmp_path / "set")
    result = encoded("image-classification", tiny.model("vit"), tmp_path / "set")
    assert torch.equal(
        result.task.load(result.split.examples.data[0], None)["inputs"], result.task.pixels(GREY)
    )


def test_folders_named_by_digits_get_a_head_of_their_own(tmp_path):
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate("abcde")), **SHAPE)
    model = saved(tmp_path / "model", transformers.ViTForImageClassification(config))
    for digit in "01":
        (tmp_path / "images" / digit).mkdir(parents=True)
        GREY.save(tmp_path / "images" / digit / "0.png")
    built = encoded("image-classification", model, tmp_path / "images").model()
    assert (built.config.id2label, built.classifier.out_features) == ({0: "0", 1: "1"}, 2)
