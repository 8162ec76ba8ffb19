"""Real tokens a second, beside Trainer at its defaults: the same random model, rows, batch and precision."""

import random
import time
from itertools import accumulate

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

from tests.support.jobs import LABELS, WORDS, make_tokenizer, needs, write_rows

WORKLOADS = {  # the model's config, the batch size, and the median length of a row
    "BERT-base": ("text-classification", transformers.BertConfig, 64, 40),
    "GPT-2": ("causal-lm", transformers.GPT2Config, 16, 120),
}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}


class StepEnds(transformers.TrainerCallback):
    def __init__(self, device):
        self.device, self.times = device, []

    def on_step_end(self, *args, **kwargs):
        torch.get_device_module(self.device).synchronize()
        self.times.append(time.perf_counter())


def with_trainer(model, examples, collate, device, folder, **settings):
    """Each step's real tokens, and the time at which it ended."""
    arguments = transformers.TrainingArguments(
        folder, use_cpu=device == "cpu", num_train_epochs=1, save_strategy="no", disable_tqdm=True, **settings
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would use every GPU, through DataParallel
    tokens, ends = [], StepEnds(device)

    def counting(batch):
        tokens.append(sum(len(example["input_ids"]) for example in batch))
        return collate(batch)

    try:
        transformers.Trainer(model, arguments, counting, examples, callbacks=[ends]).train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    return tokens, ends.times


@pytest.mark.parametrize("name", WORKLOADS)
def test_speed(run, device, tmp_path, record_property, name):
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

    ours = run(
        "ours",
        *("--task", task, "--model", tmp_path / "model", "--from_scratch", "--mixed_precision", precision),
        *("--train_data", write_rows(tmp_path / "rows.jsonl", rows), "--eval_share", 0),
        *("--batch_size", batch_size, "--num_train_epochs", 1, "--logging_steps", 1),
    ).steps
    ours = [line["tokens"] for line in ours], list(accumulate(line["seconds"] for line in ours))

    examples = []
    for row in rows:
        ids = tokenizer(row["text"])["input_ids"] + [tokenizer.eos_token_id] * (not classifies)
        examples.append({"input_ids": ids, "labels": LABELS.index(row["label"]) if classifies else ids})
    t = transformers
    model = (t.AutoModelForSequenceClassification if classifies else t.AutoModelForCausalLM).from_config(
        config
    )
    collate = (t.DataCollatorWithPadding if classifies else t.DataCollatorForSeq2Seq)(tokenizer)
    settings = {"per_device_train_batch_size": batch_size} | ({precision: True} if precision != "no" else {})
    theirs = with_trainer(model, examples, collate, device, tmp_path / "theirs", **settings)

    assert sum(ours[0]) == sum(theirs[0]) and len(ours[1]) == len(theirs[1]) == steps
    ours, theirs = (sum(tokens[warm_up:]) / (ends[-1] - ends[warm_up - 1]) for tokens, ends in (ours, theirs))
    what = f"{name} in {precision}" if device == "cuda" else f"a toy {name}"
    record_property("figure", f"{what}: {ours:,.0f} against {theirs:,.0f}, {ours / theirs:.2f}x")
