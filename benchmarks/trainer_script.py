"""A whole job for Trainer, for start_up.py:  trainer_script.py FLAGS ROWS.jsonl OUTPUT_DIR"""

import json
import sys
from typing import Any

import datasets
import transformers

from benchmarks.with_trainer import load_model


def main(job: dict[str, Any], file: str, folder: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])

    def encode(row: dict[str, Any]) -> Any:
        if "text" in row:
            return tokenizer(row["text"], truncation=True)
        tokens = tokenizer.apply_chat_template(row["messages"], truncation=True, max_length=job["max_length"])
        return {**tokens, "labels": tokens["input_ids"]}

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would wait for the network
    rows = datasets.load_dataset("json", data_files=file, split="train").map(encode)
    split = rows.train_test_split(0.1, seed=0)
    pad = transformers.DataCollatorForSeq2Seq if job["lora"] else transformers.DataCollatorWithPadding
    size = job.get("batch_size", 8)
    arguments = transformers.TrainingArguments(
        folder, report_to="tensorboard", per_device_train_batch_size=size
    )
    transformers.Trainer(load_model(job), arguments, pad(tokenizer), split["train"], split["test"]).train()


if __name__ == "__main__":
    main({"lora": False, "lora_r": 8, "lora_alpha": 8} | json.loads(sys.argv[1]), *sys.argv[2:])
