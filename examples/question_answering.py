"""Find the answer to a question in its context. It reads SQuAD's JSON, or rows of question, context, answers.

accelerate launch train.py --config recipes/question_answering.yaml
"""

import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from evenstep import Column, Example, Row, UserError, option
from evenstep.tasks import TextTask, pad

ANSWERS = Column("label", ("answers", "answer", "answer_text"), "raw", "label_column", optional=True)
START = Column("start", ("answer_start",), "label", optional=True)


class QuestionAnswering(TextTask):
    @dataclass
    class Options:
        doc_stride: int = option(128, "Tokens that a context's windows share, up to half of one.", least=0)
        max_answer_length: int = option(30, "Most tokens in a predicted answer.", least=1)

    layouts = (
        (Column("paragraphs", kind="raw"),),
        (Column("question", flag="text_column"), Column("context", flag="text_pair_column"), ANSWERS, START),
    )
    abstains = False
    sample = "sample:questions.json"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"
    auto_class, report_kind = "AutoModelForQuestionAnswering", "text"

    def regroup(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A row for each question. Its `label` lists the right answers, and the first is trained on."""
        for row in rows:
            for paragraph in row.pop("paragraphs", ()):
                for one in paragraph["qas"]:
                    answers = [] if one.get("is_impossible") else one.get("answers") or None
                    flat = {"id": one.get("id"), "context": paragraph["context"], "label": answers}
                    yield with_span(row | flat | {"question": one["question"]})
            if "question" in row:
                yield with_span(row)

    def input_of(self, row: Row) -> Any:
        return row["question"], row["context"]

    def fit(self, rows: Sequence[Row]) -> dict[str, Any]:
        return {"abstains": any(row.get("label") == [""] for row in rows)}

    def review_split(self, rows: Sequence[Row], examples: Sequence[dict]) -> None:
        """The model may give no answer only if some questions have none, as in SQuAD 2."""
        super().review_split(rows, examples)
        self.abstains = self.abstains or self.state.get("abstains") or self.fit(rows)["abstains"]

    def encode(self, row: Row) -> list[Example]:
        """Each window has the question. One without the whole answer is to point at its first token."""
        tokens = self.tokenizer(
            row["question"].strip(), row["context"], return_offsets_mapping=True, verbose=False
        )
        offsets, sides = tokens.pop("offset_mapping"), tokens.sequence_ids()
        context = [place for place, side in enumerate(sides) if side == 1]
        others = [place for place, side in enumerate(sides) if side != 1]
        if (room := self.max_length - len(others)) < 1:
            raise UserError(f"{where(row)}: the question leaves no room for its context. Raise --max_length.")
        begin, end = row.get("span", (0, 0))
        answer = [place for place in context if offsets[place][0] < end and offsets[place][1] > begin]
        shared, examples = min(self.options.doc_stride, room // 2), []
        for first in range(0, max(len(context) - shared, 1), room - shared):
            places = sorted(others + context[first : first + room])
            data = {name: [values[place] for place in places] for name, values in tokens.items()}
            data["offsets"] = [offsets[place] if sides[place] == 1 else (-1, -1) for place in places]
            holds_answer = answer and answer[0] in places and answer[-1] in places
            data["ends"] = [places.index(answer[0]), places.index(answer[-1])] if holds_answer else [0, 0]
            examples.append(Example(data, len(places), targets=2 * ("label" in row)))
        return examples

    def collate(self, examples: list[dict], length: int | None) -> dict[str, Any]:
        offsets, ends = pad([e["offsets"] for e in examples], -1, length), [e["ends"] for e in examples]
        return self.collate_tokens(examples, length) | {"offsets": offsets, "ends": torch.tensor(ends)}

    def head_settings(self) -> dict[str, Any]:
        return {"num_labels": 2}  # whatever head the model had before

    def forward(self, model: nn.Module, batch: dict[str, Any]) -> Tensor:
        """Each token's score as the start and as the end. Padding must have no part in their softmax."""
        output = self.run(model, batch)
        logits = torch.stack([output.start_logits, output.end_logits], dim=2).float()
        return logits.masked_fill(batch["inputs"]["attention_mask"][..., None] == 0, -1e9)

    def loss(self, logits: Tensor, batch: dict[str, Any]) -> Tensor:
        return nn.functional.cross_entropy(logits, batch["ends"], reduction="none").sum(dim=1)

    def predict(self, model: nn.Module, logits: Tensor, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Each window's best span, in characters of the context, and its score for giving no answer."""
        begins, ends = batch["offsets"].unbind(dim=2)
        as_start, as_end = logits.masked_fill(begins[..., None] < 0, -1e9).unbind(dim=2)
        size = logits.shape[1]
        allowed = logits.new_ones(size, size).triu().tril(self.options.max_answer_length - 1).bool()
        score, best = (
            (as_start[:, :, None] + as_end[:, None]).masked_fill(~allowed, -3e9).flatten(1).max(dim=1)
        )
        begin, end = begins.gather(1, best[:, None] // size), ends.gather(1, best[:, None] % size)
        return {"score": score, "none": logits[:, 0].sum(dim=1), "span": torch.cat([begin, end], dim=1)}

    def decode(self, row: Row, predicted: list[Any]) -> dict[str, Any]:
        best = max(predicted, key=lambda window: window["score"])
        has_none = self.abstains and min(window["none"] for window in predicted) > best["score"]
        begin, end = (0, 0) if has_none else best["span"]
        return {"prediction": row["context"][begin:end]} | {k: row[k] for k in ("id", "label") if row.get(k)}

    def measure(self, lines: list[dict[str, Any]], loss: float) -> dict[str, float]:
        pairs = [(words(x["prediction"]), list(map(words, x["label"]))) for x in lines if "label" in x]
        return {
            "exact_match": sum(found in right for found, right in pairs) / len(pairs),
            "f1": sum(max(overlap(found, one) for one in right) for found, right in pairs) / len(pairs),
        } | super().measure(lines, loss)

    def describe(self, row: Row) -> str:
        return row["question"]

    def show(self, data: dict) -> str:
        (first, last), ids = data["ends"], data["input_ids"]
        return self.mark_targets(ids, [first <= place <= last for place in range(len(ids))])


def with_span(row: Row) -> Row:
    """Answers come as SQuAD's list, as the Hub's {"text": [...], "answer_start": [...]}, or as texts."""
    given, start = row.pop("label", None), row.pop("start", None)
    if given is None:
        return row
    if isinstance(given, dict) and isinstance(given["text"], list):
        given = [dict(zip(given, values)) for values in zip(*given.values())]
    given = given if isinstance(given, list) else [given]
    answers = [one if isinstance(one, dict) else {"text": str(one), "answer_start": start} for one in given]
    if not answers:  # the question has none
        return row | {"label": [""]}
    text, start = answers[0]["text"], answers[0].get("answer_start") or 0
    found = [match.span() for match in re.finditer(re.escape(text), row["context"])]
    if not found:
        raise UserError(f"{where(row)}: the answer {text[:80]!r} isn't in its context. Copy it from there.")
    return row | {
        "label": [one["text"] for one in answers],
        "span": min(found, key=lambda s: abs(s[0] - start)),
    }


def where(row: Row) -> str:
    return f"{row['_file']}, {row['question'][:80]!r}"


def words(text: str) -> list[str]:
    """As SQuAD compares answers: in lower case, without punctuation and articles."""
    return re.sub(
        r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))
    ).split()


def overlap(found: list[str], right: list[str]) -> float:
    shared = (Counter(found) & Counter(right)).total()
    return 2 * shared / (len(found) + len(right)) if shared else float(found == right)
