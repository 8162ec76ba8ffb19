"""A tiny random model of any transformers architecture, with weights large enough for a mistake to show."""

import re
from typing import Any

import torch
import transformers

AUTO = {
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "causal-lm": "AutoModelForCausalLM",
    "chat": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "image-classification": "AutoModelForImageClassification",
}

SMALL = {  # the whole name of a setting, and its value
    r"vocab_size|(src|tgt|decoder)_vocab_size|vocab_size_per_layer_input": 40,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim|pooler_hidden_size": 32,
    r"(input|output)_embedding_size|lru_width|attention_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|ffn_hidden_size|d_ff|d_inner|dff|hidden_dim": 48,
    r"num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers": 2,
    r"num_(\w+_)?(attention_)?heads|n_heads?|(en|de)coder_attention_heads": 4,
    r"(global_)?head_dim|d_kv|d_head|qk_(rope|nope)_head_dim|v_head_dim|rotary_dim|\w+_lora_rank": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts|hidden_size_per_layer_input": 4,
    r"num_experts_per_tok|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window|local_attention|window_size|attention_chunk_size|attention_window": 24,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"initializer_range|init_std": 0.2,
    r"pad_token_id|pad_index|decoder_start_token_id": 0,
    r"use_cache": False,
    r"eos_token_id|eos_index": 1,
    r"(bos|cls|sep)_token_id": 3,
}
MAY_BE_UNSET = r"token_id|^head_dim|key_value_heads|^vocab_size|experts"
OF_IMAGES = {
    r"hidden_size|embedding_size": 16,
    r"intermediate_size": 32,
    r"num_hidden_layers|num_attention_heads": 2,
    r"initializer_range": 0.2,
    r"image_size": 64,
}


def shrunk(config: Any, table: dict[str, Any]) -> dict[str, Any]:
    """The settings to change, also in the configs of a model's parts."""
    changes = {}
    for name, value in config.to_dict().items():
        small = [small for pattern, small in table.items() if re.fullmatch(pattern, name)]
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = {"model_type": part.model_type} | shrunk(part, table)
        elif small and (
            type(value) in (int, float, bool) or (value is None and re.search(MAY_BE_UNSET, name))
        ):
            changes[name] = small[0]
    return changes


def tiny_model(task: str, kind: str, **settings: Any) -> Any:
    table = OF_IMAGES if task == "image-classification" else SMALL
    settings = shrunk(transformers.AutoConfig.for_model(kind), table) | settings
    start = {"decoder_start_token_id": 0} if task == "seq2seq" or "t5" in kind else {}
    config = transformers.AutoConfig.for_model(kind, **start | settings)
    auto = getattr(transformers, AUTO[task])
    with torch.device("meta"):
        assert auto.from_config(config).num_parameters() < 3e7, "it doesn't shrink"
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.float32)
