"""QLoRA's frozen weights: NF4 through bitsandbytes, for the linear layers of a model's repeated blocks.

They are quantized on the CPU, whichever device then computes, so all hardware gets the same weights.
"""

import copy
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from evenstep.lib.errors import UserError
from evenstep.lib.model_files import ModelFiles, explaining_failure

SETTINGS = "quantization_config.json"
"""Beside an adapter, whose base must be quantized in the same way wherever it is used."""


def are_in(files: ModelFiles) -> bool:
    """Whether this model has 4-bit weights with no flag."""
    return (Path(files.source) / SETTINGS).is_file() or is_stored_so(files)


def is_stored_so(files: ModelFiles) -> bool:
    return bool((getattr(files.base_config, "quantization_config", None) or {}).get("load_in_4bit"))


def loading_settings(auto: Any, config: Any, files: ModelFiles) -> dict[str, Any]:
    """For `from_pretrained`. It quantizes each matrix as it reads it, so the whole model needn't fit."""
    if not find_spec("bitsandbytes"):
        raise UserError('4-bit weights need bitsandbytes. Install it: pip install -e ".[qlora]"')
    settings = {"device_map": {"": "cpu"}, "dtype": torch.float32}
    if is_stored_so(files):
        return settings
    with explaining_failure(files.base), torch.device("meta"):
        outline = auto.from_config(copy.deepcopy(config), trust_remote_code=files.trust_remote_code)
    blocks = (part for part in outline.modules() if isinstance(part, nn.ModuleList))
    inside = {layer for block in blocks for layer in block.modules()}
    layers = {name: part for name, part in outline.named_modules() if type(part) in (nn.Linear, Conv1D)}
    if inside.isdisjoint(layers.values()):
        raise UserError(f"{files.base} has no blocks of linear layers to quantize. Leave out --load_in_4bit.")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=[name for name, part in layers.items() if part not in inside],  # such as a head
    )
    return settings | {"quantization_config": nf4}


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    from bitsandbytes.nn import Linear4bit

    return {name: part for name, part in model.named_modules() if isinstance(part, Linear4bit)}


def renew_misfits(model: nn.Module) -> set[str]:
    """Beside 4-bit layers, transformers 5.15 loads a head of another size as it is. Returns such weights."""
    misfits = set()
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer.weight.shape != (layer.out_features, layer.in_features):
            model.set_submodule(
                name, nn.Linear(layer.in_features, layer.out_features, layer.bias is not None)
            )
            misfits.add(f"{name}.weight")
    return misfits


def compute_as_linear(model: nn.Module) -> None:
    """In float32, or in autocast's type where that is on."""
    for layer in quantized_layers(model).values():
        # Otherwise, on some processors, an evaluation repacks the weights for a kernel that can't train.
        layer.support_avx512bf16_for_cpu = False
        layer.register_forward_pre_hook(follow_autocast)


def follow_autocast(layer: Any, args: tuple) -> None:
    device = args[0].device.type
    layer.compute_dtype = (
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    )


@torch.no_grad()
def dequantized(model: Any) -> Any:
    """With float32 layers that compute what the 4-bit ones and their adapters did. peft would round again."""
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in quantized_layers(model).items():
        matrix = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
        if (adapted := name.removesuffix(".base_layer")) != name:
            adapter = model.get_submodule(adapted)
            matrix += (
                adapter.scaling["default"] * adapter.lora_B.default.weight @ adapter.lora_A.default.weight
            )
        is_transposed = getattr(layer, "source_cls", None) is Conv1D
        with torch.device("meta"):
            plain = Conv1D(*matrix.shape) if is_transposed else nn.Linear(*matrix.shape[::-1])
        plain.weight, plain.bias = (
            nn.Parameter(matrix.T.contiguous() if is_transposed else matrix),
            layer.bias,
        )
        model.set_submodule(adapted, plain)
    inner = model.get_base_model()
    inner.hf_quantizer.remove_quantization_config(inner)
    inner.is_loaded_in_4bit = False
    return model


def saved_apart(config: Any, files: ModelFiles, folder: Path) -> Any:
    """An adapter's config without these settings. With them, its base would be taken as quantized already."""
    if not hasattr(config, "quantization_config") or hasattr(files.base_config, "quantization_config"):
        return config
    settings = vars(config := copy.deepcopy(config)).pop("quantization_config")
    (folder / SETTINGS).write_text(json.dumps(settings.to_dict(), indent=2))
    return config


def loading_code(files: ModelFiles) -> tuple[list[str], list[str]]:
    """For the model card: the lines that read the settings, and the argument that passes them."""
    if is_stored_so(files):
        return [], []
    reading = [
        "import json",
        f'with open(transformers.utils.cached_file(folder, "{SETTINGS}")) as settings:',
        "    four_bits = transformers.BitsAndBytesConfig.from_dict(json.load(settings))",
    ]
    return reading, ["    quantization_config=four_bits,"]
