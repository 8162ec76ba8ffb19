"""Conversations, with the loss on the assistant's turns only, their end tokens included."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from torch import Tensor, nn

from evenstep.bases.conversation import Conversation, refuse_unknown_roles, template_tokens, turn_end, windows
from evenstep.bases.generating import GeneratingTask
from evenstep.bases.next_token import next_token_labels, perplexity, summed_cross_entropy, targets_of
from evenstep.bases.text import target_column, text_column
from evenstep.lib.errors import UserError
from evenstep.lib.readers import Column, Row, locate_row
from evenstep.task import Batch, Data, Example, Prediction

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
"""For a model that has no chat template of its own. It is saved with the tokenizer."""

ANSWER = ("completion", "response", "answer", "output", "label")
PROMPT = Column("prompt", kind="messages", flag="text_column")
FORMS = (
    (Column("messages", ("messages", "conversations", "conversation"), "messages", "text_column"),),
    (
        text_column("instruction"),
        Column("input", ("input", "context", "instances.input"), flag="text_pair_column", optional=True),
        target_column("output", "response", "instances.output"),
    ),
    (
        text_column("prompt", "question", "input", "text"),
        Column("input", ("context", "passage"), flag="text_pair_column", optional=True),
        target_column(*ANSWER),
    ),
    (PROMPT, Column("completion", ANSWER, "messages", "label_column", is_label=True)),
    (PROMPT, target_column(*ANSWER)),
)
BESIDE_ANY_FORM = (
    Column("system", ("system", "system_prompt", "system_message"), optional=True, sparse=True),
    Column("history", kind="messages", optional=True, sparse=True),
    Column("tools", ("tools", "functions"), "tools", optional=True, sparse=True),
)


class Chat(GeneratingTask):
    layouts = tuple((*form, *BESIDE_ANY_FORM) for form in FORMS)
    sample = "sample:chats.jsonl"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    auto_class = "AutoModelForCausalLM"
    pipeline_tag = "text-generation"
    may_chunk_logits = True  # saves time and memory, as long as `loss` is the plain cross-entropy
    target_name = "assistant's turn to learn"

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = super().tokenizer
        if not tokenizer.chat_template:
            opens = tokenizer.encode("a")[0] == tokenizer.bos_token_id
            tokenizer.chat_template = ("{{ bos_token }}" if opens else "") + PLAIN_TEMPLATE
            self.decided["Template"] = "a plain one, since the model has none"
        return tokenizer

    def end_tokens(self) -> list[Any]:
        return [self.end_token(), turn_end(self.tokenizer)]

    def unlearned_tokens(self) -> list[int]:
        """The template's tokens, if the model never saw them. That shows in an end token of its own."""
        own, end = self.inherited.eos_token_id or self.end_token(), turn_end(self.tokenizer)
        if end is None or end in (own if isinstance(own, list) else [own]):
            return []
        return template_tokens(self.tokenizer) if self.config.rules.trains_template_tokens else []

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Turn each form of row into `messages`. The last answer is taken out, and becomes the `label`."""
        for row in rows:
            request = "\n\n".join(part for part in (row.pop("text", None), row.pop("input", None)) if part)
            system = row.pop("system", None)
            prompt = [m | {"weight": 0} if m["role"] == "assistant" else m for m in row.pop("prompt", ())]
            messages = [
                *row.pop("history", ()),
                *row.pop("messages", ()),
                *prompt,
                *([{"role": "user", "content": request}] if request else ()),
                *row.pop("completion", ()),
            ]
            if system and messages[0]["content"] != system:
                messages.insert(0, {"role": "system", "content": system})
            if "label" not in row and len(messages) > 1 and messages[-1]["role"] == "assistant":
                answer = messages.pop()
                calls = [json.dumps(call["function"]) for call in answer.get("tool_calls", ())]
                row["label"] = answer["content"] or " ".join(calls)
                if answer != {"role": "assistant", "content": row["label"]}:
                    row["answer"] = answer
            yield row | {"messages": messages}

    def input_of(self, row: Row) -> Any:
        return row["messages"], row.get("tools")

    def encode(self, row: Row) -> Example | list[Example]:
        if self.config.rules.strict:
            refuse_unknown_roles(row)
        answer = [row.get("answer", {"role": "assistant", "content": row["label"]})] if "label" in row else []
        kept = self.max_length
        try:
            conversation = Conversation(self.tokenizer, row["messages"] + answer, row.get("tools"))
            ids, is_target = conversation.mark_answers(self.ends)
            prompt = conversation.prompt(len(row["messages"]))
        except TemplateError as error:
            raise UserError(
                f"{locate_row(row)}: the model's chat template can't render this row: "
                f"{str(error).rstrip('.')}. Change the row, or choose a --model whose template can."
            ) from error
        if (lost := conversation.lost_from_last) and self.config.rules.strict:
            raise UserError(
                f"{locate_row(row)}: the model's chat template leaves out the last answer's {lost}, which "
                "wouldn't be learned. Put it into the answer's text, remove it, or choose another --model."
            )
        parts = windows(is_target, kept) if self.config.rules.splits_long_chats else []
        examples: list[Example] = []
        for start, first, end in parts or [(0, 0, kept)]:
            targets = [False] * (first - start) + is_target[first:end]
            # A row's answer is generated once, with its first example.
            asked = prompt[-1 if examples else -self.prompt_length :]
            data = {"input_ids": ids[start:end], "is_target": targets, "prompt": asked}
            length = max(len(targets), len(asked))  # in a row without an answer, the prompt is the longer
            examples.append(Example(data, length, sum(targets), len(ids) > kept, conversation.warnings))
        return examples if len(examples) > 1 else examples[0]

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self.ends} {self.new_tokens}"  # a prompt leaves room for new tokens

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch, prompts = self.collate_tokens(examples, length), self.collate_prompts(examples, length)
        return batch | {"labels": next_token_labels(batch, examples, length), "prompts": prompts}

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """The labels are already shifted by one. Any other loss works too, and then gets whole logits."""
        return summed_cross_entropy(logits, batch["labels"], self.config.label_smoothing_factor)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return self.generate(model, batch["prompts"])

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        """`loss` is the cross-entropy alone, whatever `loss` above returns."""
        return {"perplexity": perplexity(loss)} | super().measure(lines, loss)

    def show(self, data: Data) -> str:
        return self.mark_targets(data["input_ids"], targets_of(data))

    def describe(self, row: Row) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in row["messages"])
