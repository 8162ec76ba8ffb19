"""Conversations, with the loss on the assistant's turns only, their end tokens included."""

from collections.abc import Iterable
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError
from torch import Tensor, nn
from torch.nn import functional

from evenstep.errors import UserError
from evenstep.readers import Column, Row, locate_row
from evenstep.tasks.base import Batch, Conditions, Data, Example, Prediction, pad
from evenstep.tasks.shared.generating import GeneratingTask
from evenstep.tasks.shared.next_token import next_token_labels, perplexity, targets_of, use_chunked_head
from evenstep.tasks.shared.text import target_column, text_column

PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
"""For a model that has no chat template of its own. It is saved with the tokenizer."""


class Chat(GeneratingTask):
    layouts = (
        (Column("messages", ("messages", "conversations", "conversation"), "messages", "text_column"),),
        (
            text_column("instruction"),
            Column("input", ("input", "context", "instances.input"), flag="text_pair_column", optional=True),
            target_column("output", "response", "instances.output"),
        ),
        (
            text_column("prompt", "question", "input", "text"),
            target_column("completion", "response", "answer", "output", "label"),
        ),
    )
    sample = "sample:chats.jsonl"
    default_model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    auto_class = "AutoModelForCausalLM"
    lora_task_type = "CAUSAL_LM"
    pipeline_tag = "text-generation"
    causal = True

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = super().tokenizer
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        return tokenizer

    @cached_property
    def special(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder
        return {self.end_token(), *(number for number, token in added.items() if token.special)}

    def regroup(self, rows: Iterable[Row]) -> Iterable[Row]:
        """Every form of row becomes `messages`, with the assistant's last answer as the `label`."""
        for row in rows:
            if "messages" not in row:
                request = "\n\n".join(part for part in (row.pop("text"), row.pop("input", None)) if part)
                yield row | {"messages": [{"role": "user", "content": request}]}
            elif len(row["messages"]) > 1 and row["messages"][-1]["role"] == "assistant":
                yield row | {"messages": row["messages"][:-1], "label": row["messages"][-1]["content"]}
            else:
                yield row

    def encode(self, row: Row) -> Example:
        answer = [{"role": "assistant", "content": row["label"]}] if "label" in row else []
        try:
            ids, is_target = self.mark_answers(row["messages"] + answer)
            prompt = self.tokenize(self.render(row["messages"], prompting=True))["input_ids"]
        except TemplateError as error:
            raise UserError(f"{locate_row(row)}: the chat template refuses this row: {error}") from error
        kept = self.max_length
        room = min(kept, (self.positions or kept + self.new_tokens) - self.new_tokens)
        data = {"input_ids": ids[:kept], "is_target": is_target[:kept], "prompt": prompt[-room:]}
        return Example(data, len(ids[:kept]), targets=sum(is_target[:kept]), truncated=len(ids) > kept)

    def cache_key(self) -> str:
        return f"{super().cache_key()} {self.new_tokens}"  # a prompt leaves room for the new tokens

    def render(self, messages: list[dict[str, str]], *, prompting: bool = False) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompting)

    def tokenize(self, text: str) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def mark_answers(self, messages: list[dict[str, str]]) -> tuple[list[int], list[bool]]:
        """Most templates have no generation markers, so each answer is looked for in the rendered text."""
        text = self.render(messages)
        tokens = self.tokenize(text)
        ids, spans = tokens["input_ids"], tokens["offset_mapping"]
        is_target, end = [False] * len(ids), 0
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn == 0:
                continue
            after_prompt = max(end, len(commonprefix([text, self.render(messages[:turn], prompting=True)])))
            start, end = find_answer(text, message["content"], after_prompt)
            following = next((i for i, (left, _) in enumerate(spans) if left >= end), len(ids))
            closing = next((i for i in range(following, len(ids)) if ids[i] in self.special), None)
            if closing is not None and not text[end : spans[closing][0]].strip():
                end = spans[closing][1]
            elif turn == len(messages) - 1:  # the template ends an answer with nothing
                ids, spans = [*ids, self.end_token()], [*spans, (len(text), len(text) + 1)]
                is_target, end = [*is_target, False], len(text) + 1
            for index, (left, right) in enumerate(spans):
                is_target[index] |= index > 0 and left < end and right > start
        return ids, is_target

    def collate(self, examples: list[Data], length: int | None) -> Batch:
        batch, prompts = self.collate_tokens(examples, length), [example["prompt"] for example in examples]
        return batch | {
            "labels": next_token_labels(batch, examples, length),
            "prompts": {
                "input_ids": pad(prompts, self.tokenizer.pad_token_id, length, left=True),
                "attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0, length, left=True),
            },
        }

    def speed_up(self, model: nn.Module, conditions: Conditions) -> None:
        super().speed_up(model, conditions)
        use_chunked_head(self, model)  # faster; off once you edit `forward`, `loss` or `predict`

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)  # the same as model(**batch["inputs"]).logits, but faster

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Summed over each example's targets. The labels are already shifted by one; IGNORED adds 0."""
        logits, labels = logits.float().flatten(0, 1), batch["labels"]
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: Batch) -> Tensor:
        return self.generate(model, batch["prompts"])

    def measure(self, lines: list[Prediction], loss: float) -> dict[str, float]:
        return {"perplexity": perplexity(loss)} | super().measure(lines, loss)

    def show(self, data: Data) -> str:
        return self.mark_targets(data["input_ids"], targets_of(data))

    def describe(self, row: Row) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in row["messages"])


def find_answer(text: str, content: str, after: int) -> tuple[int, int]:
    """Templates may trim an answer, or drop its reasoning."""
    for spelling in (content, content.strip(), content.rpartition("</think>")[2].strip()):
        if (start := text.find(spelling, after)) >= 0:
            return start, start + len(spelling)
    raise TemplateError("it rewrites the assistant's text, so the answer can't be found.")
