import shutil

import pytest
import torch
import transformers

from evenstep.errors import UserError
from evenstep.flags import read_config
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


def test_a_broken_image_is_named_from_a_loader_worker(tiny, tmp_path):
    images = shutil.copytree(tiny.data("image-classification", 11), tmp_path / "images")
    (images / "red/2.png").write_bytes(b"not a picture")
    train(tmp_path / "run", *tiny.job("image-classification"), "--train_data", images).refused("red/2.png")


def test_an_unknown_augmentation_is_named():
    with pytest.raises(UserError, match="flip and crop"):
        read_config("train", ["--augment", "blur"])
