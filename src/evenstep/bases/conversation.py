"""A conversation as the model's template renders it, and which of its tokens are the answers.

An answer is what the template adds after the prompt, up to its end token. A template may rewrite earlier
turns, as Qwen3 drops their reasoning, so a prompt need not be how the whole text begins. The two are lined
up at the prompt's last message, which is found by rendering once more with a mark in each.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from evenstep.lib.errors import UserError, listing
from evenstep.lib.readers import Row, locate_row

Message = dict[str, Any]
MARK = re.compile("\ufdd0([0-9]+)\ufdd0")  # Unicode keeps this character for a program's own use
LONG_CHAT = 50  # questions. Rendering all earlier turns for each answer takes quadratic time
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
READ_BY_US = {"role", "content", "tool_calls", "tool_call_id"}


def turn_end(tokenizer: Any) -> int | None:
    """The token that the template puts after an answer. It may differ from the model's own end token."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ufdd0"}]
    after = ""
    with suppress(TemplateError):  # it may insist on more, such as a system message
        after = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("\ufdd0")[2]
    first = next(iter(tokenizer.encode(after.strip(), add_special_tokens=False)), None)
    return first if first in tokenizer.added_tokens_decoder and first != tokenizer.unk_token_id else None


def template_tokens(tokenizer: Any) -> list[int]:
    """The added tokens that the template puts around a question and its answer."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "?"}]
    ids = tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False), add_special_tokens=False)
    return sorted({*ids} & {*tokenizer.added_tokens_decoder} - {tokenizer.unk_token_id})


class Conversation:
    """Raises TemplateError for what the template can't render. What it only leaves out is in `warnings`."""

    def __init__(self, tokenizer: Any, messages: list[Message], tools: list[Any] | None) -> None:
        self.tokenizer, self.messages, self.tools = tokenizer, messages, tools
        self.text = self.render(messages)
        tokens = self.tokenize(self.text)
        self.ids: list[int] = tokens["input_ids"]
        self.starts = [start for start, _ in tokens["offset_mapping"]] + [len(self.text)]
        self.warnings: dict[str, str] = {}
        self.lost_from_last: str | None = None
        """What the last answer says or thinks, and the template leaves out."""
        self.marked = [with_mark(message, turn) for turn, message in enumerate(messages)]
        self.places = self.find_marks()
        self.edges = [*sorted(self.places.values()), len(self.text)]
        self.questions = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
        self.check_context()

    def render(self, messages: list[Message], *, prompting: bool = False, with_tools: bool = True) -> str:
        tools = self.tools if with_tools else None
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompting
            )
        except (TypeError, ValueError, LookupError) as error:  # from the template's own expressions
            raise TemplateError(str(error)) from error

    def tokenize(self, text: str) -> Any:
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def prompt(self, turns: int) -> list[int]:
        return self.tokenize(self.render(self.messages[:turns], prompting=True))["input_ids"]

    def find_marks(self) -> dict[int, int]:
        """Where in the text each marked turn begins."""
        pieces, places, place = MARK.split(self.render(self.marked)), {}, 0
        if "".join(pieces[::2]) != self.text:
            raise TemplateError("it rewrites the text of a message, so the answers can't be found")
        for before, turn in zip(pieces[::2], pieces[1::2]):
            places[int(turn)] = place = place + len(before)
        return places

    def mark_answers(self, ends: list[int]) -> tuple[list[int], list[bool]]:
        """The tokens, and whether each is a target."""
        is_target, end = [False] * len(self.ids), 0
        for turn, message in enumerate(self.messages):
            if message["role"] != "assistant" or turn == 0:
                continue
            start = max(1, end, self.end_of_prompt(turn, end, ends))
            end, is_closed = self.end_of_answer(message, start, ends)
            self.check_answer(message, self.text[self.starts[start - 1] : self.starts[end]])
            counts = message.get("weight") != 0
            if not is_closed and turn == len(self.messages) - 1:  # the template ends an answer with nothing
                ids = [*self.ids, self.tokenizer.eos_token_id]
                return ids, is_target[:start] + [counts] * (len(ids) - start)
            is_target[start:end] = [counts] * (end - start)
        return self.ids, is_target

    def end_of_prompt(self, turn: int, last_end: int, ends: list[int]) -> int:
        """The first token that the prompt for this turn doesn't have."""
        prompt = self.render(self.history(turn), prompting=True)
        is_closed = last_end > 0 and self.ids[last_end - 1] in ends
        if self.messages[turn - 1]["role"] == "assistant" and is_closed:
            closer = self.tokenizer.convert_ids_to_tokens(self.ids[last_end - 1])  # in place of a mark
            place, tail = self.starts[last_end - 1], closer + prompt.rpartition(closer)[2]
        else:
            *before, tail = MARK.split(prompt)
            place = self.places[int(before[-1])] if before else 0
        # The tokens before an end token don't depend on what follows, so they needn't be found again.
        known = last_end - 1 if is_closed and self.starts[last_end - 1] <= place else 0
        ids = self.tokenize(self.text[self.starts[known] if known else 0 : place] + tail)["input_ids"]
        return known + len(commonprefix([self.ids[known : known + len(ids)], ids]))

    def history(self, turn: int) -> list[Message]:
        """The marked messages before a turn. Late in a long chat, only its opening and its last question."""
        count = bisect_left(self.questions, turn)
        if count <= LONG_CHAT:
            return self.marked[:turn]
        return self.marked[: self.questions[0]] + self.marked[self.questions[count - 1] : turn]

    def end_of_answer(self, message: Message, start: int, ends: list[int]) -> tuple[int, bool]:
        """The place just after the answer, and whether it closes with an end token."""
        next_turn = self.edges[bisect_right(self.edges, self.starts[start], hi=len(self.edges) - 1)]
        said = message["content"].rpartition("</think>")[2].strip()
        found = self.text.find(said, self.starts[start - 1], next_turn)
        after_text = max(start, bisect_left(self.starts, found + len(said))) if found >= 0 else start
        bound = bisect_left(self.starts, next_turn)
        for index in range(after_text, bound):
            if self.ids[index] in ends:
                return index + 1, True
        return bound if "tool_calls" in message else after_text, False

    def check_answer(self, message: Message, rendered: str) -> None:
        calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        if any(rendered.count(name) < count for name, count in calls.items()):
            raise TemplateError(f"it leaves out the tool call {listing(calls)}")
        thought, _, said = message["content"].rpartition("</think>")
        if said.strip() not in rendered and not calls:
            raise TemplateError("it rewrites the assistant's text, so the answer can't be found")
        parts = {"text beside a tool call": said, "reasoning": thought.replace("<think>", "")}
        parts |= {f"`{key}`": value for key, value in other_fields(message).items() if isinstance(value, str)}
        for name, part in parts.items():
            if part.strip() not in rendered:
                self.warn_of(name, part)
                if message is self.messages[-1] and re.search("reason|think|text beside", name):
                    self.lost_from_last = name

    def check_context(self) -> None:
        """Find what the template leaves out: a part whose removal doesn't change the text."""
        messages, first = self.messages, self.messages[0]
        lost = [m for turn, m in enumerate(messages) if self.marked[turn] != m and turn not in self.places]
        may_be_lost = first["role"] == "system" and first["content"].strip() not in self.text
        if may_be_lost and self.render(messages[1:]) == self.text:
            lost.append(first)
        if lost:
            raise TemplateError(f"it leaves out a message with the role {listing([lost[0]['role']])}")
        # Some data sets also list the tools in the system message.
        names = (str(tool.get("function", tool).get("name")) for tool in self.tools or ())
        is_listed = all(first["role"] == "system" and name in first["content"] for name in names)
        if not is_listed and self.render(messages, with_tools=False) == self.text:
            raise TemplateError("it has no place for `tools` and tool calls")
        for key, value in {k: v for message in messages for k, v in other_fields(message).items()}.items():
            if self.render([{k: v for k, v in m.items() if k != key} for m in messages]) == self.text:
                self.warn_of(f"`{key}`", value)

    def warn_of(self, part: str, value: Any) -> None:
        self.warnings[f"have {part} in a turn where the chat template leaves it out"] = listing([value])


def with_mark(message: Message, turn: int) -> Message:
    """The mark goes after any opening space or tag, since templates trim the one and look for the other."""
    role, text = message["role"], message["content"]
    if role == "assistant" or (role == "system" and turn == 0) or not text.strip():
        return message
    return message | {"content": re.sub(r"^\s*(<\w+>)?", f"\\g<0>\ufdd0{turn}\ufdd0", text)}


def other_fields(message: Message) -> Message:
    fields = {key: value for key, value in message.items() if key not in READ_BY_US and value not in ("", [])}
    return {key: value for key, value in fields.items() if not (key == "weight" and value in (0, 1))}


def refuse_unknown_roles(row: Row) -> None:
    for message in row["messages"]:
        if message["role"] not in ROLES and message.get("weight") != 0:
            raise UserError(
                f"{locate_row(row)}: the role {listing([message['role']])} is none of {listing(ROLES)}. "
                'Call it `assistant` if its turns are to be learned, or else give them "weight": 0.'
            )


def windows(is_target: list[bool], size: int) -> list[tuple[int, int, int]]:
    """Each window's start, first target and end. They cover all targets; later ones are half context."""
    targets = [place for place, counts in enumerate(is_target) if counts]
    found = [(0, 0, size)] if targets and targets[0] < size else []
    for place in targets:
        if not found or place >= found[-1][2]:
            start = min(place - size // 2, targets[-1] + 1 - size)
            found.append((start, place, start + size))
    return found
