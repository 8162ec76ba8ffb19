"""The planner for large Llamas on 8 GPUs of 80 GB. The models are on the meta device."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import peft
import torch
import transformers

from evenstep.config import Config
from evenstep.engine.batching.planner_setup import make_planner
from evenstep.engine.distributed.backend import Backend
from evenstep.engine.model.module import TaskModule
from evenstep.lib.extensions import CHUNKED_HEAD, PACKING, FastPaths
from evenstep.lib.layers import hold_frozen_in

GPUS, BATCH, STEPS = 8, 128, 20
LLAMAS = {"1B": (2048, 8192, 16, 32), "8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}
JOBS = ("1B, DDP", "1B, FSDP", "8B, FSDP", "70B with LoRA, FSDP")


def llama(job: str) -> torch.nn.Module:
    size = job.replace(",", "").split()[0]
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    config = transformers.LlamaConfig(
        vocab_size=128256,
        num_key_value_heads=8,
        tie_word_embeddings=size == "1B",
        **dict(zip(names, LLAMAS[size])),
    )
    with torch.device("meta"):
        model: Any = transformers.LlamaForCausalLM(config)
        if "LoRA" in job:
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
            hold_frozen_in(torch.bfloat16, model)
    return model


class EightGpus(Backend):
    def __init__(self, sharded: bool) -> None:
        super().__init__(SimpleNamespace(device=torch.device("cuda"), num_processes=GPUS), "bf16")
        self.sharded = self.lockstep = self.reshards = sharded

    def least_memory(self) -> float:
        return 80e9


def plan(job: str, model: torch.nn.Module, recomputes: bool) -> tuple[float, list[int], list[int]]:
    """The limit in tokens and, for each step, its micro-batches and the fewest that the limit allows."""
    steps = np.random.default_rng(0).lognormal(math.log(250), 0.75, (STEPS, BATCH)).clip(8, 1024).astype(int)
    stand_in: Any = SimpleNamespace(
        generates=False, longest=lambda task: 1024, examples=SimpleNamespace(lengths=steps)
    )
    module = TaskModule(stand_in, model, stand_in)
    module.fast_paths, module.recomputes = FastPaths({PACKING: None, CHUNKED_HEAD: None}), recomputes
    planner = make_planner(
        module, Config(batch_size=BATCH), stand_in, EightGpus("FSDP" in job), training=True
    )
    planned = [max(len(planner.plan(step.tolist(), gpu)) for gpu in range(GPUS)) for step in steps]
    # A row that is over the limit still runs, alone.
    needed = [math.ceil(np.minimum(step / planner.max_tokens, 1).sum() / GPUS) for step in steps]
    return planner.max_tokens, planned, needed
