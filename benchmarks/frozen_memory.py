"""The bytes of a model's frozen weights under LoRA, with and without 4 bits, and an estimate for a 7B model.

python -m benchmarks.frozen_memory [MODEL]
"""

import sys
from typing import Any

import torch
import transformers
from torch import nn

from evenstep.cli.flags import read_config
from evenstep.engine.model.building import make_task

WAYS = {"float32": ("no", []), "16 bits": ("bf16", []), "4 bits": ("bf16", ["--load_in_4bit"])}


def held_bytes(weight: Any) -> int:
    """With the scales of a 4-bit matrix, which lie beside it."""
    state = getattr(weight, "quant_state", None)
    return weight.nbytes + sum(one.nbytes for one in (state.as_dict(packed=True) if state else {}).values())


def main(name: str = "HuggingFaceTB/SmolLM2-360M") -> None:
    for way, (precision, flags) in WAYS.items():
        config = read_config("train", ["--task", "causal-lm", "--model", name, "--lora", *flags])
        config.precision = precision
        frozen = [
            weight for weight in make_task(config).build_model().parameters() if not weight.requires_grad
        ]
        print(f"{name}, {way}: {sum(map(held_bytes, frozen)) / 1e6:,.0f} MB")
    quantized: list[Any] = [weight for weight in frozen if hasattr(weight, "quant_state")]
    each = sum(map(held_bytes, quantized)) / sum(weight.quant_state.shape.numel() for weight in quantized)

    with torch.device("meta"):  # the config's defaults are those of Llama 2 7B
        large = transformers.LlamaForCausalLM(transformers.LlamaConfig())
    linears = [part for part in large.model.layers.modules() if isinstance(part, nn.Linear)]
    inside = sum(part.weight.numel() for part in linears)
    rest, adapters = (
        large.num_parameters() - inside,
        sum(config.lora_r * sum(p.weight.shape) for p in linears),
    )
    print(
        f"Estimate for {large.num_parameters() / 1e9:.2f}B weights: {inside / 1e9:.2f}B at {each:.3f} bytes "
        f"are {inside * each / 1e9:.2f} GB; the other {rest / 1e9:.2f}B in 16 bits, {2 * rest / 1e9:.2f} GB; "
        f"adapters with their gradients and AdamW's moments, {16 * adapters / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
