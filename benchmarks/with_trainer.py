"""One timed run of transformers' Trainer, for speed.py:  with_trainer.py JOB.json SETTING OUTPUT_DIR"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from transformers.trainer_pt_utils import get_length_grouped_indices


def load_model(job: dict[str, Any]) -> Any:
    classifies = job["task"] == "text-classification"
    auto = (
        transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    )
    model = auto.from_pretrained(job["model"], dtype=torch.float32)
    if not job["lora"]:
        return model
    import peft

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=job["lora_r"], lora_alpha=job["lora_alpha"], target_modules="all-linear"
    )
    return peft.get_peft_model(model, lora)


def main(job: dict[str, Any], setting: str, output_dir: str) -> None:
    strategy, _, accumulation = setting.replace("defaults", "random").partition(" ")
    model, tokenizer = load_model(job), transformers.AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    classifies = job["task"] == "text-classification"
    pad = (transformers.DataCollatorWithPadding if classifies else transformers.DataCollatorForSeq2Seq)(
        tokenizer
    )
    padded: list[int] = []

    def collate(examples: list[dict[str, Any]]) -> Any:
        batch = pad(examples)
        padded.append(batch["input_ids"].numel())
        return batch

    def trainer(examples: list[dict[str, Any]], optimizer: Any = None) -> Any:
        order = strategy
        if strategy == "group_by_length":
            # On a few batches Trainer would shrink its groups to nothing, so group them as on a whole file.
            lengths = [len(example["input_ids"]) for example in examples]
            examples = [examples[i] for i in get_length_grouped_indices(lengths, job["batch_size"], 50)]
            order = "sequential"
        arguments = transformers.TrainingArguments(
            output_dir,
            per_device_train_batch_size=job["batch_size"] // int(accumulation or 1),
            gradient_accumulation_steps=int(accumulation or 1),
            train_sampling_strategy=order,
            num_train_epochs=1,
            prediction_loss_only=True,  # or it would keep every logit of the evaluation
            save_strategy="no",
            disable_tqdm=True,
        )
        rows = Dataset.from_list(examples)
        return transformers.Trainer(model, arguments, collate, rows, rows, optimizers=(optimizer, None))

    first = trainer(job["warm_up"] or job["examples"])
    print("Rows", len(job["examples"]), flush=True)
    if job["warm_up"]:
        first.train()
        timed = trainer(job["examples"], getattr(first.optimizer, "optimizer", first.optimizer)).train
    else:
        timed = first.evaluate
    padded.clear()
    began = time.perf_counter()
    timed()
    print("MEASURED", json.dumps({"seconds": time.perf_counter() - began, "padded_tokens": sum(padded)}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], sys.argv[3])
