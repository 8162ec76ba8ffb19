"""A frozen companion, and the two examples that have one."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from evenstep.cli.flags import read_config
from evenstep.engine.data.splits import load_splits
from evenstep.engine.distributed.tensor_files import stored_tensors
from evenstep.engine.model.building import make_task
from tests.support import faults
from tests.support.jobs import EXACT, assert_identical_weights, assert_same_run, own_task, write_rows
from tests.support.launch import Group, evaluate, read_lines, train
from tests.support.plain import losses_and_norms, plain_loop

ADAMW = ("--learning_rate", 0.003, "--batch_size", 4, "--max_steps", 5, "--logging_steps", 1)
ADAMW += ("--report_to", "none")


def train_with_trl(model, rows, adapter, folder):
    import datasets
    import peft
    import trl

    policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = peft.PeftModel.from_pretrained(policy, adapter, is_trainable=True) if adapter else policy
    settings = trl.DPOConfig(
        folder,
        per_device_train_batch_size=4,
        max_steps=5,
        learning_rate=0.003,
        logging_steps=1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(model), datasets.Dataset.from_list(rows)
    reference = (
        None if adapter else transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    )
    trainer = trl.DPOTrainer(policy, reference, args=settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    (folder / "trl.json").write_text(
        json.dumps([e["loss"] for e in trainer.state.log_history if "loss" in e])
    )


@pytest.mark.parametrize("form", ["texts", "messages, with LoRA"])
def test_dpo_equals_trl_on_any_processes_after_a_resume_and_in_eval_py(tiny, tmp_path, form):
    pytest.importorskip("trl")
    rows, model, lora = read_lines(tiny.data("dpo", 20)), tiny.model("gpt2"), []
    if form != "texts":
        roles, model, lora = {"prompt": "user"}, tiny.model("llama"), ["--lora"]
        rows = [{k: [{"role": roles.get(k, "assistant"), "content": v}] for k, v in r.items()} for r in rows]
    job = *tiny.job("dpo"), "--model", model, "--train_data", write_rows(tmp_path / "rows.jsonl", rows), *lora
    run = train(tmp_path / "one", *job, *ADAMW).ok()
    losses = [line["loss"] for line in run.steps]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) and np.ptp(losses) > 0.01

    # TRL gets the same batches, and the same adapters to begin with.
    adapter = lora and train(tmp_path / "start", *job, *ADAMW, "--learning_rate", 0).ok().folder / "model"
    in_order = [rows[index] for index in np.random.RandomState([42, 0]).permutation(20)]
    Group(train_with_trl, model, in_order, adapter, tmp_path).wait().ok()
    assert losses == pytest.approx(json.loads((tmp_path / "trl.json").read_text()), abs=1e-4)

    assert train(tmp_path / "two", *job, *ADAMW, hooks=[faults.signal_in_step(2)], processes=2).status == 143
    resumed = train(tmp_path / "two", "--resume", processes=2).ok()
    assert [line["loss"] for line in resumed.steps] == pytest.approx(losses, abs=1e-5)
    assert abs(run.metrics["reward_margin"]) > 1e-3
    for number, scored in enumerate([run.folder, run.folder / "checkpoints/step-5"]):
        again = evaluate(tmp_path / f"again-{number}", "--model", scored).ok()
        assert again.metrics == pytest.approx(run.metrics, abs=1e-6)


def test_dpo_reads_a_conversation_alike_in_each_form(tiny, tmp_path):
    ask, answers = {"role": "user", "content": "sun"}, {"chosen": "rain hill", "rejected": "salt"}
    answers = {key: [{"role": "assistant", "content": text}] for key, text in answers.items()}
    whole = {key: [ask, *turns] for key, turns in answers.items()}
    prompts = [[ask], [{"from": "human", "value": "sun"}], "sun"]
    rows = [*({"prompt": prompt} | answers for prompt in prompts), {"prompt": "sun"} | whole, whole]
    for number, row in enumerate(rows):
        data = write_rows(tmp_path / f"{number}.jsonl", [row])
        flags = *tiny.job("dpo"), "--model", tiny.model("llama"), "--train_data", data, "--eval_data", data
        config = read_config("train", flags)
        split, _ = load_splits(task := make_task(config), config)
        shown = task.show(split.examples.data[0])
        assert shown == "user sun </s> assistant[[rain hill </s>]] over user sun </s> assistant[[salt </s>]]"


def test_the_reference_is_where_the_run_began_also_for_an_adapter_and_after_a_merge(tiny, tmp_path):
    job = *tiny.job("dpo"), *ADAMW
    first = train(tmp_path / "first", *job, "--lora").ok()
    second = train(tmp_path / "second", *job, "--model", first.folder / "checkpoints/step-5").ok()
    assert second.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)  # not against the adapter's base
    train(first.folder, "--resume", "--merge_lora").ok()
    shutil.rmtree(first.folder / "checkpoints")
    for run in (first, second):
        again = evaluate(run.folder / "again", "--model", run.folder).ok()
        assert again.metrics == pytest.approx(run.metrics, abs=1e-5)
    assert str(tmp_path) not in (second.folder / "model/evenstep.json").read_text()


def test_distillation_equals_a_plain_loop_and_keeps_to_its_teacher(tiny, tmp_path):
    folder = shutil.copytree(tiny.model("llama"), tmp_path / "teacher")
    teacher = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def loss_of(logits, ids):
        taught = (teacher(ids[None]).logits[0, :-1].detach() / 2).softmax(dim=1)
        divergence = functional.kl_div((logits[:-1] / 2).log_softmax(dim=1), taught, reduction="sum")
        return 0.5 * functional.cross_entropy(logits[:-1], ids[1:], reduction="sum") + 0.5 * 4 * divergence

    job = *tiny.job("distillation"), "--teacher", folder, *EXACT, "--batch_size", 5, "--max_steps", 4
    run = train(tmp_path / "run", *job).ok()
    logged, weights = plain_loop(
        tiny, "causal-lm", 11, 4, lambda model: torch.optim.SGD(model.parameters(), 0.05), loss_of=loss_of
    )
    assert losses_and_norms(run) == pytest.approx(logged, rel=1e-4) and run.weights.keys() <= weights.keys()
    assert run.metrics["perplexity"] == pytest.approx(math.exp(2 * run.metrics["loss_ce"]))
    assert_same_run(train(tmp_path / "fsdp", *job, processes=2, hooks=[faults.fsdp_on_cpu()]), run)

    changed = {name: 1.01 * weight for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(changed, folder / "model.safetensors")
    evaluate(tmp_path / "again", "--model", run.folder).refused("weights that the run trained against")
    train(run.folder, "--resume", "--max_steps", 5).refused("weights that the run trained against")
    other = evaluate(tmp_path / "again", "--model", run.folder, "--teacher", folder).ok()
    assert other.metrics["loss_kl"] != run.metrics["loss_kl"]


def test_a_teacher_with_other_tokens_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny.model("llama"), tmp_path / "teacher")
    text = (folder / "tokenizer.json").read_text()
    swapped = text.replace('"sun"', "?").replace('"rain"', '"sun"').replace("?", '"rain"')
    (folder / "tokenizer.json").write_text(swapped)
    train(tmp_path / "run", *tiny.job("distillation"), "--teacher", folder).refused("another tokenizer")


def test_a_companion_rests_and_is_not_saved(tmp_path):
    job = "--task", own_task("Follower", "own_tasks"), *EXACT, "--batch_size", 5, "--max_steps", 4
    run = train(tmp_path / "run", *job).ok()
    assert "the same on any number and kind of devices" in run.output and "virtual" not in run.output
    stored = [*run.weights, *stored_tensors(run.folder / "checkpoints/step-4")]
    assert len(stored) == 8 and not [name for name in stored if "companion" in name or "running" in name]
    assert train(tmp_path / "broken", *job, hooks=[faults.signal_in_step(2)]).status == 143
    assert_identical_weights(train(tmp_path / "broken", "--resume"), run)
    assert "No fault found" in train(tmp_path / "check", *job, "--check").ok().output
