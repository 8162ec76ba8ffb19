"""What the text tasks share: the tokenizer, the length limit and packed batches."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from evenstep.bases.aux_loss import AuxLoss
from evenstep.bases.embedding import grow_embedding, take_vocabulary, token_layers
from evenstep.bases.fast.paths import TextPaths, choose_fast_paths
from evenstep.bases.frozen import WithoutAdapters, companion_files
from evenstep.bases.next_token import are_logits_for, sees_later_tokens, summed_cross_entropy
from evenstep.bases.pretrained import Pretrained
from evenstep.lib.errors import UserError
from evenstep.lib.extensions import Conditions, FastPaths
from evenstep.lib.readers import Column, Row
from evenstep.lib.storage import digest
from evenstep.lib.tensors import pad
from evenstep.task import Batch, Data

POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text")
CACHES = {"use_cache": "use_cache", "use_mems": "use_mems_eval"}  # by argument; the second is XLNet's
LONG_TEXT = 100_000  # characters
TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "comment_text", "tweet", "body", "document")


def text_column(*names: str) -> Column:
    return Column("text", names, flag="text_column")


def target_column(*names: str) -> Column:
    return Column("label", names, flag="label_column", is_label=True)


class TextTask(Pretrained):
    predicts_labels = False
    """Whether it is a language model, whose logits are for batch["labels"]. Only then is a loss that the
    model adds by itself, such as a router's, trained too."""

    tokenizer_settings: dict[str, Any] = {}
    longest_row: int | None = 2_000_000  # a tokenizer takes up to 300 bytes for each character
    # The fast paths to try. Each is compared with the plain computation before it is used.
    may_pack = True
    may_chunk_logits = False
    may_skip_tokens = False
    tokenized: dict[tuple, dict[str, list[int]]] = {}
    added_tokens: Sequence[int] = ()
    """The tokens that the embedding needs new rows for."""

    @cached_property
    def causal(self) -> bool:
        """Whether the model predicts each next token."""
        return self.auto_class == "AutoModelForCausalLM"

    @cached_property
    def stored_tokenizer(self) -> Any:
        tokenizer = self.files.load_tokenizer(
            self.config.path_of(self.config.tokenizer_name), **self.tokenizer_settings
        )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @property
    def follows_tokenizer(self) -> bool:
        return self.config.from_scratch and self.config.rules.takes_vocabulary_from_tokenizer

    def load_config(self) -> Any:
        config = super().load_config()
        if self.follows_tokenizer:
            take_vocabulary(config, self.stored_tokenizer, causal=self.causal)
        return config

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.stored_tokenizer
        # `save` writes the run's limit, which a later run must not take for the model's.
        own_limit = tokenizer.init_kwargs.setdefault("own_max_length", tokenizer.model_max_length)
        tokenizer.model_max_length = min(own_limit, self.positions or math.inf)
        return tokenizer

    @cached_property
    def positions(self) -> int | None:
        """The most tokens that the model can take, if it has such a limit."""
        config = self.model_config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        if positions and config.model_type in POSITIONS_AFTER_PADDING:
            return positions - config.pad_token_id - 1
        return positions if positions and positions > 0 else None

    @cached_property
    def max_length(self) -> int:  # type: ignore[override]
        flag, asked = self.length_flag()
        if asked and self.positions and asked > self.positions:
            raise UserError(f"{flag} {asked} is more than the model's limit of {self.positions} tokens.")
        if asked and asked <= self.tokenizer.num_special_tokens_to_add():
            raise UserError(f"{flag} {asked} leaves no room beside the tokenizer's special tokens: raise it.")
        return asked or min(self.tokenizer.model_max_length, 1024)

    def length_flag(self) -> tuple[str, int | None]:
        return "--max_length", self.config.max_length

    def cache_key(self) -> str:
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        if rules is not None:  # an earlier call may have left these set
            rules.no_truncation()
            rules.no_padding()
        settings = [tokenizer.chat_template, tokenizer.eos_token, tokenizer.truncation_side, self.max_length]
        of_model = [self.positions, self.head_settings(), transformers.__version__]
        return digest(rules.to_str() if rules else tokenizer.get_vocab(), settings, of_model)

    def end_token(self) -> int:
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"The tokenizer of {self.source} has no end token. Choose a language model.")
        return self.tokenizer.eos_token_id

    @cached_property
    def framing(self) -> list[int]:
        """The special tokens that the tokenizer puts around a text."""
        return self.tokenizer("")["input_ids"]

    def clipped(self, text: str) -> str:
        """Enough of a text that will be truncated anyway. A tokenizer takes 200 bytes for each character."""
        size = LONG_TEXT
        while size < len(text):
            part = text[-size:] if self.tokenizer.truncation_side == "left" else text[:size]
            if len(self.tokenizer(part, verbose=False)["input_ids"]) > 2 * self.max_length:
                return part
            size *= 4
        return text

    def tokens_of(self, text: Any, limit: int | None = None) -> dict[str, list[int]]:
        """As `self.tokenizer(text)`, for a text or a pair. It is truncated to `limit`."""
        if known := self.tokenized.get((text, limit)):
            return known
        return {name: values[0] for name, values in self.tokenize_texts([text], limit).items()}

    def tokenize_ahead(self, texts: list[Any], limit: int | None = None) -> None:
        """For `tokens_of`. One call of the tokenizer for many texts is several times as fast."""
        tokens = self.tokenize_texts(texts, limit) if texts else {}
        by_text = (dict(zip(tokens, values)) for values in zip(*tokens.values()))
        self.tokenized = {(text, limit): one for text, one in zip(texts, by_text)}

    def tokenize_texts(self, texts: list[Any], limit: int | None = None) -> dict[str, list[Any]]:
        """As the tokenizer's own call, which takes nearly twice as long since it also finds every offset."""
        tokenizer, plain = self.tokenizer, transformers.PreTrainedTokenizerFast
        settings = {"truncation": bool(limit), "max_length": limit, "return_attention_mask": False}
        methods = ("__call__", "_encode_plus")
        if any(getattr(type(tokenizer), name) is not getattr(plain, name) for name in methods):
            return tokenizer(texts, verbose=False, **settings).data
        keys = tokenizer([""], **settings).keys()  # the call hands its settings to the backend
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts)
        return {key: [e.ids if key == "input_ids" else e.type_ids for e in encodings] for key in keys}

    def without_repeats(self, ids: list[int]) -> slice:
        """The part of `ids` to keep. A text may already have the special tokens that the tokenizer adds."""
        first = len(ids) > 2 and ids[0] == ids[1] in self.framing
        last = len(ids) > 2 and ids[-2] == ids[-1] in self.framing
        return slice(int(first), len(ids) - last)

    def review_split(self, rows: Sequence[Row], examples: Sequence[Data]) -> None:
        """Grow the embedding if the data uses added tokens. Some tokenizers have spare ones."""
        size, known = len(self.tokenizer), getattr(self.model_config.get_text_config(), "vocab_size", None)
        if not known or size <= known:
            return
        keys = ["input_ids", "labels"] if self.model_config.is_encoder_decoder else ["input_ids"]
        can_tell = not self.config.streaming and all(key in examples[0] for key in keys)
        used = (token for data in examples for key in keys for token in data[key])
        if not can_tell or any(token >= known for token in chain([self.tokenizer.pad_token_id or 0], used)):
            self.added_tokens = range(known, size)
            self.decided["Tokens"] = f"the embedding grows from {known:,} to {size:,} rows, for added tokens"

    def load_model(self, dtype: torch.dtype | str, settings: dict[str, Any]) -> Any:
        model = super().load_model(dtype, settings)
        if self.added_tokens:
            grow_embedding(model, len(self.tokenizer), for_lora=self.config.lora)
        return model

    def load_frozen(self, name: str) -> Any:
        """It is given this task's tokens, so its own tokenizer must number them alike."""
        model, files = super().load_frozen(name), companion_files(self, name)
        ours = self.tokenizer.get_vocab()
        theirs = files.load_tokenizer(None).get_vocab() if files.has_tokenizer else {}
        if any(ours.get(token, number) != number for token, number in theirs.items()):
            raise UserError(f"{name} has another tokenizer than {self.source}. Choose two that share one.")
        return model

    def starting_model(self, model: Any) -> nn.Module:
        start: Any = super().starting_model(model)
        size = model.config.get_text_config().vocab_size
        if not isinstance(start, WithoutAdapters) and start.config.get_text_config().vocab_size < size:
            grow_embedding(start, size, for_lora=False)
        return start

    def lora_settings(self, model: Any) -> dict[str, Any]:
        tokens = sorted({*self.added_tokens, *self.unlearned_tokens()})
        layers = token_layers(model, unless_among=self.config.lora_target_modules or ())
        rows = dict.fromkeys(layers, tokens) if tokens and layers else None
        return super().lora_settings(model) | {"trainable_token_indices": rows}

    def unlearned_tokens(self) -> list[int]:
        """Tokens whose rows in the embedding were never pretrained, so that LoRA must train them."""
        return []

    def build_model(self) -> nn.Module:
        model: Any = super().build_model()
        # transformers builds a "causal" BERT or XLNet all the same.
        if self.causal and sees_later_tokens(model):
            raise UserError(
                f"{self.source} is not a causal language model: its tokens see the ones that they are to "
                "predict. Change --model or --task."
            )
        aux_loss = AuxLoss(self.causal)
        self.model_aux_loss = aux_loss if self.predicts_labels and aux_loss.is_in(model) else None
        return model

    def loss_for_perplexity(self, model: nn.Module, output: Any, batch: Batch) -> Any:
        if not (self.predicts_labels and self.causal and "labels" in batch):
            return None
        logits = output if are_logits_for(output, batch["labels"]) else self.logits(model, batch)
        return summed_cross_entropy(logits, batch["labels"])

    @cached_property
    def fast_paths(self) -> TextPaths:
        return TextPaths()

    def speed_up(self, model: nn.Module, conditions: Conditions) -> FastPaths:
        self.fast_paths = TextPaths(fixed_shapes=conditions.fixed_shapes)
        choose_fast_paths(self, model, conditions)
        return self.fast_paths

    def collate_tokens(self, examples: list[Data], length: int | None) -> Batch:
        """The model's `inputs`, padded on the right, and the indices to pack them, if that saves anything."""
        lengths = [len(example["input_ids"]) for example in examples]
        inputs = {
            "input_ids": pad([e["input_ids"] for e in examples], self.tokenizer.pad_token_id or 0, length),
            "attention_mask": pad([[1] * count for count in lengths], 0, length),
        }
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = pad([example["token_type_ids"] for example in examples], 0, length)
        return {"inputs": inputs} | self.fast_paths.packed(lengths, inputs["input_ids"].shape[1], length)

    def run(self, model: nn.Module, batch: Batch, **kwargs: Any) -> Any:
        """As `model(**batch["inputs"], **kwargs)`, without computing the padding."""
        if self.fast_paths.packing and "packed" in batch:
            return self.fast_paths.packing.run(model, batch["inputs"], batch["packed"], **kwargs)
        return model(**batch["inputs"], **kwargs)

    def logits(self, model: nn.Module, batch: Batch) -> Any:
        """As `model(**batch["inputs"]).logits`, through the fast paths."""
        if self.fast_paths.chunked_head and "predicting" in batch:
            return self.fast_paths.chunked_head(model, batch)
        no_cache = {name: False for name in CACHES if getattr(self.model_config, CACHES[name], False)}
        with self.fast_paths.skipping_tokens(model, batch):
            return self.run(model, batch, **no_cache).logits

    def mark_targets(self, ids: list[int], is_target: list[bool]) -> str:
        edges = [i for i in range(len(ids)) if i == 0 or is_target[i] != is_target[i - 1]]
        parts = [(self.tokenizer.decode(ids[a:b]), is_target[a]) for a, b in pairwise([*edges, len(ids)])]
        return "".join(f"[[{text}]]" if target else text for text, target in parts)

    def save(self, model: Any, folder: Path) -> None:
        super().save(model, folder)
        self.tokenizer.model_max_length = self.max_length  # so that `pipeline` truncates where the run did
        self.tokenizer.save_pretrained(folder)

    def loading_code(self) -> list[str]:
        lines = [*super().loading_code(), "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"]
        pipeline = f'predict = transformers.pipeline("{self.pipeline_tag}", model, tokenizer=tokenizer)'
        return [*lines, pipeline] if self.pipeline_tag else lines
