"""What the loop is compared with."""

import numpy as np
import torch
import transformers

from tests.support.jobs import LABELS
from tests.support.launch import read_lines


def plain_loop(tiny, task, rows, steps, optimizer_for, warmup=0, loss_of=None, model=None):
    """Nothing of evenstep: transformers' tokenizer, model and loss, on one row at a time."""
    classifies = task == "text-classification"
    folder = tiny.model(model or ("bert" if classifies else "gpt2"))
    auto = (
        transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    )
    model, tokenizer = (
        auto.from_pretrained(folder, dtype=torch.float32).eval(),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    data, optimizer = read_lines(tiny.data(task, rows)), optimizer_for(model)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, warmup, steps)
    orders = [np.random.RandomState([42, epoch]).permutation(rows) for epoch in range(steps)]
    logged = []
    for batch in [order[start : start + 5] for order in orders for start in range(0, rows, 5)][:steps]:
        total = count = 0
        for row in (data[index] for index in batch):
            ids = torch.tensor(
                [tokenizer(row["text"])["input_ids"] + [tokenizer.eos_token_id] * (not classifies)]
            )
            labels = torch.tensor([LABELS.index(row["label"])]) if classifies else ids
            targets = 1 if classifies else ids.shape[1] - 1
            output = model(ids, labels=labels)
            total += loss_of(output.logits[0], labels[0]) if loss_of else output.loss * targets
            count += targets
        (total / count).backward()
        logged += [total.item() / count, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return logged, model.state_dict()


def losses_and_norms(run):
    return [line[key] for line in run.steps for key in ("loss", "grad_norm")]
