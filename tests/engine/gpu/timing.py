"""One stopwatch for both sides of test_speed.py, and Trainer's side. This file must not import evenstep."""

import gc
import sys
import time

import peft
import torch
import transformers


class Stopwatch(transformers.TrainerCallback):
    """Times the steps after the warm-up. It waits for the GPU only at its start and at its stop."""

    def __init__(self, device, warm_up, steps):
        self.device, self.warm_up, self.steps = device, warm_up, steps
        self.step, self.times, self.tokens, self.peak = 0, [], [], 0

    def on_step_end(self, *args, **kwargs):
        self.step += 1
        if self.step in (self.warm_up, self.steps):
            torch.get_device_module(self.device).synchronize()
            self.times.append(time.perf_counter())
            if self.device == "cuda":
                self.peak = torch.cuda.max_memory_allocated()
                torch.cuda.reset_peak_memory_stats()

    def tokens_a_second(self):
        began, ended = self.times
        return sum(self.tokens[self.warm_up :]) / (ended - began)


def time_trainer(watch, auto_class, folder, examples, collate, lora, **settings):
    assert "evenstep" not in sys.modules, "Trainer would run with evenstep's settings"
    arguments = transformers.TrainingArguments(
        folder, use_cpu=watch.device == "cpu", num_train_epochs=1, save_strategy="no", **settings
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would use every GPU, through DataParallel

    def counting(batch):
        watch.tokens.append(sum(len(example["input_ids"]) for example in batch))
        return collate(batch)

    model = getattr(transformers, auto_class).from_pretrained(folder)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    transformers.Trainer(model, arguments, counting, examples, callbacks=[watch]).train()
    del model
    release_memory()
    return watch


def release_memory():
    """The other side's process is about to need the GPU."""
    gc.collect()
    torch.cuda.empty_cache()
