"""Real tokens a second, beside Trainer at its defaults: the same random model, rows, batch and precision.

On an H100 or later, Trainer's attention may plan each new shape from scratch, as a long run seldom must.
So its first pass over the rows is reported apart. The two then take turns.
"""

import multiprocessing
import os
import random
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers

from evenstep.engine import Monitor
from tests.engine.gpu.timing import Stopwatch, release_memory, time_trainer
from tests.support.jobs import LABELS, WORDS, make_tokenizer, needs, write_rows


class Workload(NamedTuple):
    task: str
    config: type
    batch_size: int
    median: int | None
    """Of the rows' lengths, which reach 500. With None, all are 1,024 long."""
    gigabytes: int = 0
    """The least that the GPU must have."""
    lora: bool = False


LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
llama = partial(transformers.LlamaConfig, **LLAMA_1B, num_key_value_heads=8, tie_word_embeddings=True)
WORKLOADS = {
    "BERT-base": Workload("text-classification", partial(transformers.BertConfig, num_labels=3), 64, 40),
    "GPT-2": Workload("causal-lm", transformers.GPT2Config, 16, 120),
    "GPT-2 on long rows": Workload("causal-lm", transformers.GPT2Config, 16, None, gigabytes=40),
    "Llama 1B with LoRA": Workload("causal-lm", llama, 16, 200, gigabytes=70, lora=True),
}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 32}


@pytest.fixture(scope="module")
def trainers_process(original_environment):
    """evenstep sets TF32, attention and the allocator for a whole process, so Trainer gets a new one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, original_environment, clear=True):
            process.submit(os.getpid).result()  # the first call starts it
        yield process


def time_evenstep(watch, run, *flags):
    end_step = Monitor.end_step

    def timed(monitor, batch, loss):
        watch.tokens.append(int(batch.global_batch.examples.lengths.sum()))
        watch.on_step_end()
        return end_step(monitor, batch, loss)

    with mock.patch.object(Monitor, "end_step", timed):
        shutil.rmtree(run("ours", *flags).folder)
    release_memory()
    return watch


def save_model(job, auto_class, device, folder):
    """One for LoRA is in 16 bits, as such models are published."""
    config = job.config(**TINY if device == "cpu" else {})
    dtype = torch.bfloat16 if job.lora else torch.float32
    with torch.device(device):
        getattr(transformers, auto_class).from_config(config, dtype=dtype).save_pretrained(folder)
    release_memory()


def random_rows(count, median):
    rng = random.Random(0)
    lengths = [
        min(500, 1 + int(median * rng.lognormvariate(0, 0.6))) if median else 1023 for _ in range(count)
    ]
    return [{"text": " ".join(rng.choices(WORDS, k=n)), "label": rng.choice(LABELS)} for n in lengths]


@pytest.mark.parametrize("name", WORKLOADS)
def test_speed(run, trainers_process, device, tmp_path, record_property, name):
    """Real tokens a second, against Trainer's defaults."""
    job, model = WORKLOADS[name], tmp_path / "model"
    warm_up, steps, rounds, precision = 1, 3, 1, "no"
    if device == "cuda":
        if torch.cuda.get_device_properties(0).total_memory < job.gigabytes * 1e9:
            pytest.skip(f"needs {job.gigabytes} GB")
        warm_up, steps, rounds = 5, 35, 3
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    classifies = needs(job.task) == "text-classification"
    auto_class = "AutoModelForSequenceClassification" if classifies else "AutoModelForCausalLM"
    save_model(job, auto_class, device, model)
    tokenizer = make_tokenizer("<s> $A </s>" if classifies else "$A", pad_token="<pad>")
    tokenizer.save_pretrained(model)

    rows, examples = random_rows(steps * job.batch_size, job.median), []
    for row in rows:
        ids = tokenizer(row["text"])["input_ids"] + [tokenizer.eos_token_id] * (not classifies)
        examples.append({"input_ids": ids, "labels": LABELS.index(row["label"]) if classifies else ids})
    flags = ["--task", job.task, "--model", model, "--mixed_precision", precision, "--lora", job.lora]
    flags += ["--train_data", write_rows(tmp_path / "rows.jsonl", rows), "--eval_share", 0]
    flags += ["--batch_size", job.batch_size, "--num_train_epochs", 1]
    collator = transformers.DataCollatorWithPadding if classifies else transformers.DataCollatorForSeq2Seq
    theirs = auto_class, model, examples, collator(tokenizer), job.lora
    settings = {name: name == precision for name in ("bf16", "fp16")}
    settings["per_device_train_batch_size"] = job.batch_size

    watch = partial(Stopwatch, device, warm_up, steps)
    trainer = partial(trainers_process.submit, time_trainer, watch(), *theirs, **settings)
    first = trainer().result()
    turns = [(time_evenstep(watch(), run, *flags), trainer().result()) for _ in range(rounds)]
    assert {(sum(one.tokens), one.step) for turn in turns for one in turn} == {(sum(first.tokens), steps)}
    what = f"{name} in {precision}" if device == "cuda" else f"a toy {name}"
    record_property(
        "figure", f"{what}: {compared(turns)}; Trainer's first pass {first.tokens_a_second():,.0f}"
    )


def compared(turns):
    ours, theirs = ([one.tokens_a_second() for one in side] for side in zip(*turns))
    leads = sorted(a / b for a, b in zip(ours, theirs))
    peaks = " against ".join(f"{one.peak / 1e9:.1f} GB" for one in turns[-1])
    return (
        f"{statistics.median(ours):,.0f} against {statistics.median(theirs):,.0f}, "
        f"{statistics.median(leads):.2f}x ({leads[0]:.2f}-{leads[-1]:.2f}), in {peaks}"
    )
