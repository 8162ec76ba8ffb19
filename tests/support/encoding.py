"""A task with its data read and encoded, in this process: what --check shows, without its trials."""

from dataclasses import dataclass
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from evenstep.cli.flags import read_config
from evenstep.engine.data.cache import collecting_messages
from evenstep.engine.data.splits import load_eval_split, load_splits
from evenstep.engine.model.building import build_on_cpu, make_task
from tests.support.jobs import needs


@dataclass
class Encoded:
    task: Any
    split: Any
    warnings: str

    @property
    def shown(self):
        return [self.task.show(data) for data in self.split.examples.data]

    @property
    def classes(self):
        return [self.task.classes_of(row) for row in self.split.rows]

    def model(self):
        return build_on_cpu(self.task, self.task.config).model.eval()


def encoded(task, model, data, *flags, script="train"):
    source = ["--train_data", data, "--eval_share", 0] if script == "train" else ["--eval_data", data]
    task = make_task(read_config(script, ["--task", needs(task), "--model", model, *source, *flags]))
    with collecting_messages() as records:
        split = (
            load_splits(task, task.config)[0]
            if script == "train"
            else load_eval_split(task, task.config, None)
        )
    warnings = [record.getMessage() for record in records if record.levelname == "WARNING"]
    return Encoded(task, split, "\n".join(text for text in warnings if "hold out" not in text))


def byte_tokenizer(single="$A", words=(), **settings):
    """It loses no character, and has the few merged `words` that a test needs."""
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    names = dict.fromkeys([*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)])
    rules = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    rules.add_special_tokens(special)
    rules.pre_tokenizer, rules.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    rules.post_processor = processors.TemplateProcessing(single, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=rules, bos_token="<s>", eos_token="</s>", **settings)


def scripted_llama(tokenizer, table, **generation):
    """It goes from one token to the next by {token: {next: logit}}. None stands for any other token."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, bos_token_id=0, **shape))
    number, rows = tokenizer.convert_tokens_to_ids, model.model.embed_tokens.weight
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for place, (token, logits) in enumerate(table.items()):
            rows[number(token) if token else slice(None)] = torch.eye(16)[place]
            for following, logit in logits.items():
                model.lm_head.weight[number(following), place] = logit / 4
    model.generation_config.update(**generation)
    return model


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder
