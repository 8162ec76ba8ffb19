"""One timed run of Trainer or TRL's SFTTrainer, for speed.py:  with_trainer.py JOB.json SETTING OUTPUT_DIR"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset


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


def on_one_gpu(arguments: Any) -> Any:
    """Trainer would use every GPU, through DataParallel, and multiply the batch by their number."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def make_trainer(
    job: dict[str, Any], setting: str, model: Any, rows: Dataset, folder: str, optimizer: Any
) -> Any:
    """The rows are already in the order that their sampler would give them on a long run."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    accumulation = int(setting.split()[1]) if setting.startswith("batch_rebalance") else 1
    settings = {
        "per_device_train_batch_size": job["batch_size"] // accumulation,
        "gradient_accumulation_steps": accumulation,
        "train_sampling_strategy": "batch_rebalance" if accumulation > 1 else "sequential",
        "num_train_epochs": 1,
        "prediction_loss_only": True,  # or it would keep every logit of the evaluation
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not torch.accelerator.is_available(),
        "bf16": job["mixed_precision"] == "bf16",
        "fp16": job["mixed_precision"] == "fp16",
    }
    if setting.startswith("TRL"):
        import trl

        own = {"padding_free": True, "max_length": None, "gradient_checkpointing": False}
        arguments = on_one_gpu(trl.SFTConfig(folder, **own, **settings))
        return trl.SFTTrainer(model, arguments, None, rows, None, tokenizer, optimizers=(optimizer, None))
    classifies = job["task"] == "text-classification"
    collator = transformers.DataCollatorWithPadding if classifies else transformers.DataCollatorForSeq2Seq
    arguments = on_one_gpu(transformers.TrainingArguments(folder, **settings))
    return transformers.Trainer(
        model, arguments, collator(tokenizer), rows, rows, optimizers=(optimizer, None)
    )


def main(job: dict[str, Any], setting: str, folder: str) -> None:
    model, optimizer, padded = load_model(job), None, list[int]()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: padded.append(args[0].numel()))
    rows = Dataset.from_list(job["grouped" if setting == "group_by_length" else "timed"])
    first = make_trainer(job, setting, model, Dataset.from_list(job["warm_up"]) or rows, folder, optimizer)
    print("Rows", len(rows), flush=True)
    timed = first.evaluate
    if job["warm_up"]:
        first.train()
        optimizer = getattr(first.optimizer, "optimizer", first.optimizer)
        timed = make_trainer(job, setting, model, rows, folder, optimizer).train
    padded.clear()
    began = time.perf_counter()
    timed()
    print("MEASURED", json.dumps({"seconds": time.perf_counter() - began, "padded_tokens": sum(padded)}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2], sys.argv[3])
