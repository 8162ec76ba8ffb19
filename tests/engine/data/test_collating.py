"""Loader workers."""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import torch

from evenstep.cli.flags import read_config
from evenstep.engine.batching.collating import Collator
from evenstep.engine.batching.parcels import Parcel
from evenstep.engine.model.building import make_task
from evenstep.lib.extensions import FastPaths
from tests.support import faults
from tests.support.jobs import assert_same_predictions, own_task
from tests.support.launch import Group, evaluate, train


def test_600_micro_batches_of_one_row_need_few_file_descriptors(tiny, tmp_path):
    flags = [*tiny.job("language-model", held=600), "--max_steps", 1]
    trained = train(tmp_path / "run", *flags).ok()
    flags = ["--model", trained.folder, "--dataloader_num_workers", 2, "--max_micro_batch_size", 1]
    scored = evaluate(tmp_path / "out", *flags, hooks=[faults.few_open_files(256)], timeout=90).ok()
    assert_same_predictions(scored, trained)
    assert scored.metrics["examples"] == 600


def test_a_task_may_tokenize_in_a_worker(tiny, tmp_path):
    flags = [*tiny.job("language-model"), "--task", own_task("TokenizingLate"), "--max_steps", 2]
    run = train(tmp_path, *flags, "--dataloader_num_workers", 1, timeout=60).ok()
    assert run.metrics["examples"] == 7


def send_collator(flags, file):
    config = read_config("train", flags)
    file.write_bytes(pickle.dumps(Collator(make_task(config), FastPaths(), config.task)))


def receive_collator(file):
    print(type(pickle.loads(file.read_bytes()).task).__name__)


def test_a_worker_that_is_a_new_process_finds_a_task_from_a_file(tmp_path):
    Group(send_collator, ["--task", own_task("Pictures")], tmp_path / "sent").wait().ok()
    assert Group(receive_collator, tmp_path / "sent").wait().ok().output == "Pictures\n"


def test_large_tensors_reach_the_loop_whole_and_not_through_the_pipe():
    images = torch.rand(8, 3, 128, 128)
    sent = {
        "plain": images,
        "channels last": images.contiguous(memory_format=torch.channels_last),
        "16 bits": images.bfloat16(),
        "a slice": images[3:6, 1:],
        "expanded": images[:1].expand(5, -1, -1, -1),
        "array": images.numpy() > 0.5,
        "small": torch.arange(3),
    }
    piped = ForkingPickler.dumps(Parcel(sent))
    arrived = pickle.loads(piped)
    assert len(piped) < 5000 or sys.platform != "linux"
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
    assert arrived["channels last"].is_contiguous(memory_format=torch.channels_last)
    arrived["plain"] += 1  # a model may work in place
    assert torch.equal(arrived["plain"], images + 1)
