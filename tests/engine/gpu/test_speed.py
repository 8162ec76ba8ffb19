"""Real tokens a second, beside Trainer at its defaults: the same random model, rows, batch and precision."""

import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

from evenstep.engine import Monitor
from tests.engine.gpu.timing import Stopwatch, release_memory, time_trainer
from tests.support.jobs import LABELS, WORDS, make_tokenizer, needs, write_rows

WORKLOADS = {  # the model's config, the batch size, and the median length of a row
    "BERT-base": ("text-classification", transformers.BertConfig, 64, 40),
    "GPT-2": ("causal-lm", transformers.GPT2Config, 16, 120),
}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}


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
        run("ours", *flags)
    release_memory()
    return watch


@pytest.mark.parametrize("name", WORKLOADS)
def test_speed(run, trainers_process, device, tmp_path, record_property, name):
    """Real tokens a second, against Trainer's defaults."""
    (task, kind, batch_size, median), rng = WORKLOADS[name], random.Random(0)
    classifies = needs(task) == "text-classification"
    warm_up, steps, precision = 1, 3, "no"
    if device == "cuda":
        warm_up, steps = 10, 70
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    config = kind(num_labels=3, **TINY if device == "cpu" else {})
    tokenizer = make_tokenizer("<s> $A </s>" if classifies else "$A", pad_token="<pad>")
    for part in (config, tokenizer):
        part.save_pretrained(tmp_path / "model")
    lengths = [min(500, 1 + int(median * rng.lognormvariate(0, 0.6))) for _ in range(steps * batch_size)]
    rows = [{"text": " ".join(rng.choices(WORDS, k=n)), "label": rng.choice(LABELS)} for n in lengths]

    ours = time_evenstep(
        Stopwatch(device, warm_up, steps),
        run,
        *("--task", task, "--model", tmp_path / "model", "--from_scratch", "--mixed_precision", precision),
        *("--train_data", write_rows(tmp_path / "rows.jsonl", rows), "--eval_share", 0),
        *("--batch_size", batch_size, "--num_train_epochs", 1),
    )

    examples = []
    for row in rows:
        ids = tokenizer(row["text"])["input_ids"] + [tokenizer.eos_token_id] * (not classifies)
        examples.append({"input_ids": ids, "labels": LABELS.index(row["label"]) if classifies else ids})
    auto_class = "AutoModelForSequenceClassification" if classifies else "AutoModelForCausalLM"
    collator = transformers.DataCollatorWithPadding if classifies else transformers.DataCollatorForSeq2Seq
    job = auto_class, config, examples, collator(tokenizer), tmp_path / "theirs"
    settings = {"per_device_train_batch_size": batch_size} | ({precision: True} if precision != "no" else {})
    watch = Stopwatch(device, warm_up, steps)
    theirs = trainers_process.submit(time_trainer, watch, *job, **settings).result()

    assert sum(ours.tokens) == sum(theirs.tokens) and ours.step == theirs.step == steps
    ours, theirs = ours.tokens_a_second(), theirs.tokens_a_second()
    what = f"{name} in {precision}" if device == "cuda" else f"a toy {name}"
    record_property("figure", f"{what}: {ours:,.0f} against {theirs:,.0f}, {ours / theirs:.2f}x")
