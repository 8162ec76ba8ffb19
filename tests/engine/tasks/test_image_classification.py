import shutil
import zipfile

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, features

from evenstep.cli.flags import read_config
from evenstep.lib.errors import UserError
from tests.support.encoding import encoded, saved
from tests.support.jobs import SHAPE, needs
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
        read_config("train", ["--task", needs("image-classification"), "--augment", "blur"])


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


@pytest.mark.parametrize(("kind", "white"), [(np.uint16, 4095), (np.uint16, 1023), (np.float32, 1e6)])
def test_images_that_would_be_black_or_clipped_need_their_white(tiny, tmp_path, kind, white):
    images = dict.fromkeys(["a/0.tif", "b/0.tif"], Image.fromarray((RAMP * white).astype(kind)))
    with pytest.raises(UserError, match="a/0.tif.*--image_white"):
        in_folders(tiny, tmp_path, images)
    result = in_folders(tiny, tmp_path, images, "--image_white", white)
    pixels = result.task.load(result.split.examples.data[0], None)["inputs"]
    torch.testing.assert_close(pixels, result.task.pixels(GREY), atol=0.01, rtol=0)


def test_whatever_pillow_opens_is_read_and_any_other_image_is_refused(tiny, tmp_path):
    names = ["a/0.JPG", "a/1.jfif", "b/2.tga", *["b/3.avif"] * ("avif" in features.get_supported())]
    assert len(in_folders(tiny, tmp_path, dict.fromkeys(names, GREY)).split.rows) == len(names)
    (tmp_path / "b/boxes.txt").touch()
    assert "`b/boxes.txt`" in in_folders(tiny, tmp_path, {}).warnings
    (tmp_path / "b/4.heic").touch()
    with pytest.raises(UserError, match="Pillow doesn't open: `b/4.heic`"):
        in_folders(tiny, tmp_path, {})


def test_folders_of_class_folders_are_splits(tiny, tmp_path):
    names = [f"{name}.png" for name in ("training_set/a/0", "training_set/b/0", "test_set/a/0")]
    assert in_folders(tiny, tmp_path / "splits", dict.fromkeys(names, GREY)).classes == [["a"], ["b"]]
    trains = in_folders(
        tiny, tmp_path / "trains", dict.fromkeys(["fast_train/0.png", "test_tube/0.png"], GREY)
    )
    assert trains.classes == [["fast_train"], ["test_tube"]]
    with pytest.raises(UserError, match="may be splits"):
        in_folders(tiny, tmp_path / "flat", dict.fromkeys(["TrainData/0.png", "holdout/0.png"], GREY))
    nested = in_folders(
        tiny, tmp_path / "nested", dict.fromkeys(["invalid/images/0.png", "valid/images/0.png"], GREY)
    )
    assert nested.classes == [["invalid"], ["valid"]] and not nested.warnings


@pytest.mark.parametrize(
    "splits", [("trainset", "testset"), ("TrainData", "TestData"), ("train", "holdout"), ("2023", "2024")]
)
def test_splits_never_become_the_classes(tiny, tmp_path, splits):
    images = {f"{split}/{name}/0.png": GREY for split in splits for name in ("cat", "dog")}
    with pytest.raises(UserError, match="may be splits.*--train_split"):
        in_folders(tiny, tmp_path, images)
    assert in_folders(tiny, tmp_path, images, "--train_split", splits[0]).classes == [["cat"], ["dog"]]
    assert in_folders(tiny, tmp_path, images, "--labels", *splits).task.class_names == list(splits)


def test_a_table_may_name_its_images_without_folder_or_suffix(tiny, tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("d82c.jpg", "0071.png"):
        GREY.save(tmp_path / "train" / name)
    (tmp_path / "labels.csv").write_text("id,shape\nd82c,bar\n0071.png,ring\n0071,ring\n")
    job = "image-classification", tiny.model("vit"), tmp_path / "labels.csv", "--image_column", "id"
    assert [row["image"].name for row in encoded(*job).split.rows] == ["d82c.jpg", "0071.png", "0071.png"]
    GREY.save(tmp_path / "d82c.png")
    (tmp_path / "labels.csv").write_text("id,shape\nd82c,bar\n0071,ring\n")
    with pytest.raises(UserError, match="could each be the image `d82c`"):
        encoded(*job)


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
