import json
import random
import re
from itertools import compress

import datasets
import pytest
import torch
import transformers

from evenstep.cli.flags import read_config
from evenstep.engine.model.building import make_task
from evenstep.lib.errors import UserError
from tests.support import faults
from tests.support.checkout import loaded_by_card
from tests.support.encoding import byte_tokenizer, encoded, saved, scripted_llama
from tests.support.jobs import EXACT, SHAPE, assert_same_run, sentence, write_rows
from tests.support.launch import evaluate, train

TURNS = [
    ("system", "salt"),
    ("user", "sun rain"),
    ("assistant", "sun"),
    ("user", "hill"),
    ("assistant", "road boat"),
]
MESSAGES = {"messages": [{"role": role, "content": content} for role, content in TURNS]}


@pytest.mark.parametrize(
    ("template", "row", "marked"),
    [
        (
            None,
            MESSAGES,
            "system salt </s> user sun rain </s> assistant[[sun </s>]]user hill </s> assistant[[road boat "
            "</s>]]",
        ),
        (None, {"text": "sun", "label": "rain"}, "user sun </s> assistant[[rain </s>]]"),
        (None, {"text": "sun", "input": "hill", "label": "sun"}, "user sun hill </s> assistant[[sun </s>]]"),
        (
            "{% for m in messages %}{{ m.content }} {% endfor %}",
            {"text": "sun", "label": "sun"},
            "sun[[sun </s>]]",
        ),
    ],
    ids=["messages", "prompt", "instruction", "a template with no end token"],
)
def test_chat_targets_are_the_answers_and_their_end_tokens(tiny, template, row, marked):
    task = make_task(read_config("train", map(str, tiny.job("chat"))))
    task.tokenizer.chat_template = template or task.tokenizer.chat_template
    example = task.encode(*task.regroup([dict(row)]))
    assert task.show(example.data) == marked
    assert (task.collate([example.data], 32)["labels"] != -100).sum() == example.targets


def test_an_answer_after_a_long_prompt_is_trained_and_scored(tiny, tmp_path):
    rows = [{"prompt": "sun " * length, "completion": "rain hill"} for length in (1, 20, 2, 30, 1)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    flags = [*tiny.job("chat"), *EXACT, "--train_data", data, "--eval_data", data, "--max_length", 10]
    run = train(tmp_path / "run", *flags).ok()
    assert (run.steps[0]["targets"], run.metrics["targets"], run.metrics["truncated"]) == (15, 15, 2)
    assert all(line["loss"] > 0 for line in run.predictions)


@pytest.mark.parametrize("limit", [2, 5, 12, 33, 64])
def test_every_target_of_a_long_chat_is_in_one_window(tiny, limit):
    rng = random.Random(limit)
    messages = [{"role": role, "content": sentence(rng)} for role in ["user", "assistant"] * 70]
    task = make_task(read_config("train", map(str, [*tiny.job("chat"), "--max_length", limit])))
    examples = task.encode(*task.regroup([{"messages": messages}]))
    targets = [one for e in examples for one in compress(e.data["input_ids"], e.data["is_target"])]
    assert task.tokenizer.decode(targets) == " ".join(f"{m['content']} </s>" for m in messages[1::2])
    assert all(e.length <= limit and not e.data["is_target"][0] for e in examples)


CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
# With the habits of Qwen3's: it lays reasoning out anew, and keeps it only after the last question.
REASONER = """
{{- '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' if tools }}
{%- for m in messages %}
    {%- set inline, _, said = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or inline.replace('<think>', '') %}
    {%- set asked_again = messages[loop.index:] | selectattr('role', '==', 'user') | list %}
    {{- '<|im_start|>' ~ m.role ~ '\n' if m.role != 'narrator' }}
    {{- '<think>\n' ~ thought ~ '\n</think>\n\n' if thought and not asked_again }}
    {{- said | trim if m.role != 'narrator' }}
    {%- for call in m.tool_calls %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"hour": "integer"}}}]
CALL = {"name": "tide", "arguments": {"hour": 2}}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(content="", call=CALL, **more):
    return turn("assistant", content, tool_calls=[{"type": "function", "function": call}], **more)


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


ASK, SAY = turn("user", "Tide?"), turn("assistant", "High.")
WITH_CALL = [ASK, calling(), turn("tool", "3 m"), SAY]
CALLED = f"<call>{json.dumps(CALL)}</call>"
TOOL_ROWS = {
    "empty content": {"tools": TOOLS, "messages": WITH_CALL},
    "null content": {"tools": TOOLS, "messages": [ASK, calling(None), *WITH_CALL[2:]]},
    "arguments as a string": {
        "tools": TOOLS,
        "messages": [ASK, calling(call=CALL | {"arguments": '{"hour": 2}'}), *WITH_CALL[2:]],
    },
    "a flat call with parameters": {
        "tools": TOOLS,
        "messages": [
            ASK,
            turn("assistant", "", tool_calls=[{"name": "tide", "parameters": {"hour": 2}}]),
            *WITH_CALL[2:],
        ],
    },
    "ShareGPT": {
        "tools": json.dumps(TOOLS),
        "conversations": shared(
            ("human", "Tide?"), ("function_call", json.dumps(CALL)), ("observation", "3 m"), ("gpt", "High.")
        ),
    },
}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    for name, template in {"chatml": CHATML, "reasoner": REASONER, "base": None}.items():
        tokenizer = byte_tokenizer("<s> $A", chat_template=template)
        saved(folder / name, tokenizer, scripted_llama(tokenizer, {}))

    def encode(model, row, *flags):
        data = write_rows(folder / "rows.jsonl", [row]) if isinstance(row, dict) else row
        return encoded("chat", folder / model, data, *flags)

    return encode


def assert_renders(result, messages, answers, tools=None):
    text = result.task.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert re.sub(r"\[\[|\]\]", "", result.shown[0]) == text
    assert re.findall(r"\[\[(.*?)<\|im_end\|>\]\]", result.shown[0], re.DOTALL) == answers
    assert result.shown[0].count("[[") == len(answers)


@pytest.mark.parametrize("name", TOOL_ROWS)
def test_a_call_is_a_target_and_the_tools_reply_is_not(chat, name):
    result = chat("reasoner", TOOL_ROWS[name])
    assert_renders(result, WITH_CALL, [CALLED, "High."], TOOLS)
    assert not result.warnings
    with pytest.raises(UserError, match="line 1.*can't render.*tool calls"):
        chat("chatml", TOOL_ROWS[name])


def test_what_a_template_leaves_out_is_an_error(chat):
    with pytest.raises(UserError, match="leaves out the tool call `tide`"):
        chat("chatml", {"messages": WITH_CALL})
    with pytest.raises(UserError, match="role `narrator`"):
        chat("reasoner", {"messages": [ASK, turn("narrator", "Later.", weight=0), SAY]})


def test_tools_are_found_when_the_first_rows_have_none(chat, tmp_path):
    rows = [{"messages": [ASK, SAY]}] * 200 + [TOOL_ROWS["empty content"]]
    result = chat("reasoner", write_rows(tmp_path / "rows.jsonl", rows))
    assert json.dumps(TOOLS) in result.shown[-1] and not result.warnings


def test_arrows_nulls_dont_reach_the_template(chat, tmp_path):
    other = {"tools": TOOLS, "messages": [ASK, calling(call={"name": "wind", "arguments": {"day": 1}})]}
    datasets.Dataset.from_list([TOOL_ROWS["empty content"], other]).to_parquet(tmp_path / "rows.parquet")
    result = chat("reasoner", tmp_path / "rows.parquet")
    assert_renders(result, WITH_CALL, [CALLED, "High."], TOOLS)
    assert '[[<call>{"name": "wind", "arguments": {"day": 1}}</call><|im_end|>]]' in result.shown[1]


SYSTEM, EARLIER = turn("system", "Be brief."), [turn("user", "Hello."), turn("assistant", "Hi.")]


@pytest.mark.parametrize(
    ("row", "messages", "answers"),
    [
        (
            {
                "system": "Be brief.",
                "history": [["Hello.", "Hi."]],
                "instruction": "Tide?",
                "output": "High.",
            },
            [SYSTEM, *EARLIER, ASK, SAY],
            ["Hi.", "High."],
        ),
        (
            {"system": "Be brief.", "conversations": shared(("human", "Tide?"), ("gpt", "High."))},
            [SYSTEM, ASK, SAY],
            ["High."],
        ),
        (
            {"context": "Noon.", "question": "Tide?", "answer": "High."},
            [turn("user", "Tide?\n\nNoon."), SAY],
            ["High."],
        ),
        (
            {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, ASK, SAY | {"weight": 1}]},
            [*EARLIER, ASK, SAY],
            ["High."],
        ),
        ({"prompt": [*EARLIER, ASK], "completion": [SAY]}, [*EARLIER, ASK, SAY], ["High."]),
        ({"prompt": [ASK], "completion": "High."}, [ASK, SAY], ["High."]),
        (
            {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in (ASK, SAY)]},
            [ASK, SAY],
            ["High."],
        ),
        ({"messages": [*EARLIER, SAY]}, [*EARLIER, SAY], ["Hi.", "High."]),
    ],
    ids=["history", "system", "context", "weight", "lists", "list and text", "parts", "two answers in a row"],
)
def test_every_part_of_a_row_is_in_the_conversation(chat, row, messages, answers):
    result = chat("chatml", row)
    assert_renders(result, messages, answers)
    assert not result.warnings


@pytest.mark.parametrize(
    "answer",
    [turn("assistant", "<think>It is 5.</think>5"), turn("assistant", "5", reasoning_content="It is 5.")],
)
def test_reasoning_is_a_target_as_the_template_lays_it_out(chat, answer):
    result = chat("reasoner", {"messages": [ASK, answer]})
    assert_renders(result, [ASK, answer], ["<think>\nIt is 5.\n</think>\n\n5"])
    assert not result.warnings


def test_answers_are_found_where_the_template_rewrites_earlier_turns(chat):
    messages = [
        ASK,
        calling(reasoning_content="Look."),
        turn("tool", "High."),
        SAY,
        turn("user", " a\n"),
        SAY,
    ]
    result = chat("reasoner", {"tools": TOOLS, "messages": messages})
    assert_renders(result, messages, [CALLED, "High.", "High."], TOOLS)
    assert "1 of 1 rows have `reasoning_content` in a turn where" in result.warnings


def test_unused_fields_are_named_also_from_the_cache(chat):
    row = {"rejected": "Low.", "empty": None, "messages": [ASK | {"mood": 3}, SAY]}
    for _ in range(2):
        warnings = chat("chatml", row).warnings
        assert "won't see them: `rejected`" in warnings and "1 of 1 rows have `mood`" in warnings
        assert "empty" not in warnings


def test_the_plain_template_opens_as_the_tokenizer_does(chat):
    assert chat("base", {"messages": [ASK, SAY]}).shown == ["<s>User:\nTide?\nAssistant:\n[[High.</s>]]\n"]


@pytest.mark.parametrize("lora", [False, True])
def test_the_turns_end_token_stops_generation_also_in_the_saved_model(tmp_path, monkeypatch, lora):
    tokenizer = byte_tokenizer(chat_template=CHATML)
    base = saved(
        tmp_path / "base", tokenizer, scripted_llama(tokenizer, {None: {"y": 20}, "y": {"<|im_end|>": 20}})
    )
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": text, "completion": "y"} for text in ("a", "b c d")]
    )
    flags = ["--task", "chat", "--model", base, "--train_data", data, "--eval_data", data, "--lora", lora]
    run = train(tmp_path / "run", *flags, *EXACT, "--max_steps", 1).ok()
    assert [line["prediction"] for line in run.predictions] == ["y", "y"]
    assert transformers.GenerationConfig.from_pretrained(run.folder / "model").eos_token_id == [1, 3]
    (answer,) = loaded_by_card(run.folder / "model", monkeypatch)["predict"]([ASK])
    assert answer["generated_text"][-1] == turn("assistant", "y")


@pytest.mark.parametrize("role", ["agent", "support", "assistent"])
def test_a_role_that_may_be_the_assistants_is_refused(chat, role):
    with pytest.raises(UserError, match=f"line 1: the role `{role}`.*`assistant`"):
        chat("chatml", {"messages": [ASK, turn(role, "Low."), ASK, SAY]})
    messages = [ASK, turn(role, "Low.", weight=0), ASK, SAY]
    assert_renders(chat("chatml", {"messages": messages}), messages, ["High."])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("document", "The tide tables for the north quay are posted daily.", "text that isn't in the conv"),
        ("chosen", {"from": "gpt", "value": "Low."}, "an assistant's turn"),
        ("label", False, "marks some answers as bad"),
    ],
)
def test_a_column_that_the_answers_may_rest_on_is_not_passed_over(chat, name, value, cause):
    row = {"messages": [ASK, SAY], name: value}
    with pytest.raises(UserError, match=f"`{name}` .*{cause}.*--ignore_columns {name}"):
        chat("chatml", row)
    assert not chat("chatml", row, "--ignore_columns", name).warnings


def test_a_row_without_an_answer_is_named_by_its_place_in_the_array(chat, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"messages": [ASK]}, {"messages": [ASK, SAY]}], indent=1))
    warnings = chat("chatml", tmp_path / "rows.json").warnings
    assert "no assistant's turn" in warnings and "row 1" in warnings and "--max_length" not in warnings


def test_reasoning_in_parts_is_read_and_never_dropped_from_the_last_answer(chat):
    parts = [{"type": "reasoning", "value": "It is 5."}, {"type": "text", "value": "5"}]
    row = {"messages": [ASK, turn("assistant", parts)]}
    assert "[[<think>\nIt is 5.\n</think>\n\n5<|im_end|>]]" in chat("reasoner", row).shown[0]
    with pytest.raises(UserError, match="line 1.*leaves out the last answer's `reasoning_content`"):
        chat("chatml", row)
    with pytest.raises(UserError, match="part of the type `audio`"):
        chat("chatml", {"messages": [turn("user", [{"type": "audio"}]), SAY]})


def on_a_base_model(folder, tied):
    tokenizer, _ = byte_tokenizer(chat_template=CHATML), torch.manual_seed(0)
    shape = {"vocab_size": len(tokenizer), "intermediate_size": 32, "eos_token_id": 1, **SHAPE}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=tied, **shape))
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[3] = layer.weight.data[0]  # as untrained rows are, <|im_end|> is like another
    data = write_rows(folder / "rows.jsonl", [{"prompt": text, "completion": "y"} for text in "abcd"])
    job = ["--task", "chat", "--model", saved(folder / "base", tokenizer, model), "--lora"]
    return [*job, "--train_data", data, "--eval_data", data, "--max_new_tokens", 4, "--report_to", "none"]


@pytest.mark.parametrize(
    ("tied", "flags"),
    [
        (True, []),
        (False, ["--merge_lora"]),
        (True, ["--mixed_precision", "bf16"]),
        (True, ["--lora_target_modules", "v_proj", "lm_head"]),
        (False, ["--lora_target_modules", "v_proj", "up_proj", "embed_tokens"]),
    ],
)
def test_lora_teaches_a_base_model_to_end_its_turn(tmp_path, tied, flags):
    job = [*on_a_base_model(tmp_path, tied), *flags, "--learning_rate", 0.02, "--max_steps", 60]
    run = train(tmp_path / "run", *job).ok()
    for result in (run, evaluate(tmp_path / "out", "--model", run.folder).ok()):
        assert result.metrics["hit_length_limit"] == 0
        assert [line["prediction"] for line in result.predictions] == ["y"] * 4


def test_the_rows_of_a_templates_tokens_train_alike_when_sharded_and_resumed(tmp_path):
    job = [*on_a_base_model(tmp_path, tied=True), *EXACT, "--max_steps", 3, "--resume"]
    assert train(tmp_path / "run", *job, processes=2, hooks=[faults.signal_in_step(1)]).status == 143
    sharded = train(tmp_path / "run", *job, processes=2, hooks=[faults.fsdp_on_cpu()])
    assert_same_run(sharded, train(tmp_path / "alone", *job).ok())
