"""Conversations in their common spellings, as the messages and tools that chat templates take."""

import json
from typing import Any

from evenstep.lib.errors import listing
from evenstep.lib.readers.values import BadValue, as_list, as_text, is_empty

ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """A pair of texts is a question and its answer, as in Alpaca's `history`."""
    messages: list[dict[str, Any]] = []
    for turn in as_list(value) or ():
        is_pair = isinstance(turn, list) and len(turn) == 2
        pair = ({"role": role, "content": text} for role, text in zip(("user", "assistant"), turn))
        messages += map(_message, pair) if is_pair else [_message(turn)]
    return messages or None


def as_tools(value: Any) -> list[Any] | None:
    return None if is_empty(value) else _objects(value, "tools") or None


def _message(turn: Any) -> dict[str, Any]:
    """With all its other fields, for the template to use."""
    if not isinstance(turn, dict):
        raise BadValue(f"`{str(turn)[:60]}` is not a message with a role and a content")
    rest = {key: value for key, value in turn.items() if value is not None}
    role = str(rest.pop("role", None) or rest.pop("from", "")).strip().lower()
    content = rest.pop("content" if "content" in rest else "value", None)
    if role in ("function_call", "tool_call"):
        rest["tool_calls"], content = content, None
    if calls := rest.pop("tool_calls", None) or rest.pop("function_call", None):
        rest["tool_calls"] = [_call(call) for call in _objects(calls, "tool calls")]
        content = content or ""
    role = ROLES.get(role, role)
    if isinstance(content, list) and role != "tool":
        content = _joined_parts(content, rest)
    elif isinstance(content, list) and all(isinstance(_text_of(part), str) for part in content):
        content = "".join(map(_text_of, content))
    elif role == "tool" and not isinstance(content, str | None):
        content = json.dumps(content, ensure_ascii=False)
    if not role or not isinstance(content, str):
        raise BadValue(f"a message needs a text in `role` and in `content`; this one has {listing(turn)}")
    return {"role": role, "content": as_text(content) or content, **rest}


def _joined_parts(parts: list[Any], rest: dict[str, Any]) -> str:
    """The text of a content that comes in parts. Reasoning and tool calls go into `rest`."""
    texts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        thought = kind in ("reasoning", "thinking") and (
            part.get(kind) or part.get("value") or part.get("text")
        )
        if isinstance(thought, str):
            rest["reasoning_content"] = rest.get("reasoning_content", "") + thought
        elif kind == "tool_call" and "value" in part:
            rest.setdefault("tool_calls", []).extend(map(_call, _objects(part["value"], "tool calls")))
        elif isinstance(text := _text_of(part), str):
            texts.append(text)
        else:
            raise BadValue(f"a message has a part of the type {listing([kind])}, and only text can be read")
    return "".join(texts)


def _text_of(part: Any) -> Any:
    if not isinstance(part, dict):
        return part
    return part.get("text", part.get("value") if part.get("type") == "text" else None)


def _call(call: dict[str, Any]) -> dict[str, Any]:
    """APIs give the arguments as a JSON string, which most templates would quote a second time."""
    call = call if "function" in call else {"type": "function", "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadValue(f"the tool call {str(function)[:60]} has no `name`")
    key = next((key for key in ("arguments", "parameters", "args") if key in function), "arguments")
    arguments = _objects(function.get(key) or {}, "a call's arguments")
    if len(arguments) != 1:
        raise BadValue(f"the arguments of `{function['name']}` must be one JSON object")
    others = {name: value for name, value in function.items() if name != key}
    return call | {"function": others | {"arguments": arguments[0]}}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """From one object or a list of them, either of which may be spelled out."""
    try:
        items = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        items = as_list(value) if value.startswith("[") else None
    if isinstance(items, dict):
        return [items]
    if not isinstance(items, list) or not all(isinstance(item, dict | str) for item in items):
        raise BadValue(f"{what} must be JSON objects, and `{str(value)[:60]}` isn't")
    return [one for item in items for one in (_objects(item, what) if isinstance(item, str) else [item])]


def without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
