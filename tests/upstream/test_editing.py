"""Each edit of docs/editing.md, made in a copy of the checkout, and other edits that must take effect."""

import re
import sys
from collections import Counter
from copy import deepcopy

import pytest
import torch
import transformers
from torch.nn import functional

from evenstep.cli.flags import read_config
from evenstep.cli.task_classes import BUILT_IN_TASKS
from evenstep.engine.model.building import build_on_cpu, make_task
from tests.support import faults
from tests.support.checkout import block_under, copy_checkout, edited_checkout, replace_in
from tests.support.jobs import EXACT, LABELS, assert_identical_weights, assert_same_run, edit, needs
from tests.support.launch import ROOT, evaluate, read_lines, shell, train
from tests.support.plain import losses_and_norms, plain_loop

STEPS, RATE = 6, 0.05
SHORT = (*EXACT, "--batch_size", 5, "--max_steps", STEPS)


class Project:
    """An edited copy, and a job to run in it."""

    def __init__(self, folder, job, *titles):
        self.folder, self.flags = edited_checkout(folder / "copy", *titles), [*job, *SHORT]
        self.hooks = [faults.use_checkout(self.folder)]

    def train(self, name, *flags, hooks=(), **options):
        return train(self.folder / name, *self.flags, *flags, hooks=[*self.hooks, *hooks], **options)

    def assert_resumes_to(self, whole, *flags):
        assert self.train("stopped", *flags, hooks=[faults.signal_in_step(3)]).status == 143
        resumed = self.train("stopped", *flags, "--resume")
        assert_identical_weights(resumed, whole)
        assert "step-3" in resumed.output and "Warning" not in resumed.output
        return resumed

    def assert_two_processes_match(self, whole, *flags):
        assert_same_run(self.train("two", *flags, processes=2), whole)


def assert_matches_plain_loop(run, tiny, task, optimizer_for, loss_of=None):
    logged, weights = plain_loop(tiny, task, 11, STEPS, optimizer_for, loss_of=loss_of)
    assert losses_and_norms(run.ok()) == pytest.approx(logged, rel=1e-4)
    torch.testing.assert_close(run.weights, {name: weights[name] for name in run.weights}, atol=1e-5, rtol=0)


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), lr=RATE, **settings)


def test_every_diff_has_a_test():
    sections = (ROOT / "docs/editing.md").read_text().split("\n## ")[1:]
    titles = [section.split("\n")[0] for section in sections]
    assert len(titles) == 10 and all(
        f'"{title}"' in (ROOT / "tests/upstream/test_editing.py").read_text() for title in titles
    )


def test_layer_wise_rates(tiny, tmp_path):
    def by_layer(model):
        body = model.transformer
        layers = [[body.ln_f], [body.h[1]], [body.h[0]], [body.wte, body.wpe]]
        weights = [[weight for part in layer for weight in part.parameters()] for layer in layers]
        return torch.optim.SGD([{"params": group, "lr": RATE * 0.8**n} for n, group in enumerate(weights)])

    project = Project(tmp_path, tiny.job("language-model"), "Layer-wise rates")
    run = project.train("whole")
    assert_matches_plain_loop(run, tiny, "causal-lm", by_layer)
    project.assert_resumes_to(run)
    project.assert_two_processes_match(run)


def test_adafactor(tiny, tmp_path):
    def adafactor(model):
        return transformers.Adafactor(model.parameters(), 0.01, scale_parameter=False, relative_step=False)

    # Llama, since Adafactor would blow up the rounding noise that is the gradient of GPT-2's key bias.
    job = [*tiny.job("language-model"), "--model", tiny.model("llama")]
    project, flags = Project(tmp_path, job, "Adafactor"), ["--optim", "adamw", "--learning_rate", 0.01]
    run = project.train("whole", *flags).ok()
    logged, _ = plain_loop(tiny, "causal-lm", 11, STEPS, adafactor, model="llama")
    assert losses_and_norms(run) == pytest.approx(logged, rel=1e-4)
    project.assert_resumes_to(run, *flags)
    project.assert_two_processes_match(run, *flags)


def test_class_weights(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("text-classification"), "Class weights")
    counts = Counter(row["label"] for row in read_lines(tiny.data("text-classification", 11)))
    weight = torch.tensor([11 / 3 / counts[label] for label in LABELS])
    run = project.train("whole")
    assert_matches_plain_loop(
        run,
        tiny,
        "text-classification",
        sgd,
        lambda logits, label: -weight[label] * logits.log_softmax(0)[label],
    )
    project.assert_resumes_to(run)
    project.assert_two_processes_match(run)
    again = evaluate(tmp_path / "again", "--model", run.folder, hooks=project.hooks).ok()
    unweighted = evaluate(tmp_path / "plain", "--model", run.folder).ok()
    assert again.metrics == pytest.approx(run.metrics)
    assert [line["loss"] for line in again.predictions] == pytest.approx(
        [line["loss"] * weight[LABELS.index(line["label"])].item() for line in unweighted.predictions]
    )


def test_a_z_loss(tiny, tmp_path):
    def with_z_loss(logits, ids):
        z_loss = logits[:-1].logsumexp(dim=1).square().sum()
        return functional.cross_entropy(logits[:-1], ids[1:], reduction="sum") + 1e-4 * z_loss

    project = Project(tmp_path, tiny.job("causal-lm"), "A z-loss")
    run = project.train("whole")
    assert_matches_plain_loop(run, tiny, "causal-lm", sgd, with_z_loss)
    assert "not the chunked head" in run.output and "packed" in run.output
    project.assert_two_processes_match(run)
    plain = evaluate(tmp_path / "plain", "--model", run.folder).ok().metrics
    assert [plain["loss"], plain["perplexity"]] == pytest.approx(
        [run.metrics["loss_ce"], run.metrics["perplexity"]]
    )


def test_an_ema(tiny, tmp_path):
    average = {}

    def averaging_sgd(model):
        def update(*_):
            for name, weight in model.state_dict().items():
                average[name] = 0.99 * average[name] + 0.01 * weight

        average.update({name: weight.clone() for name, weight in model.state_dict().items()})
        optimizer = sgd(model)
        optimizer.register_step_post_hook(update)
        return optimizer

    project = Project(tmp_path, tiny.job("language-model"), "An EMA")
    run = project.train("whole").ok()
    assert losses_and_norms(run) == pytest.approx(
        plain_loop(tiny, "causal-lm", 11, STEPS, averaging_sgd)[0], 1e-4
    )
    torch.testing.assert_close(run.weights, {name: average[name] for name in run.weights}, atol=1e-6, rtol=0)
    assert evaluate(tmp_path / "again", "--model", run.folder).ok().metrics == pytest.approx(run.metrics)
    project.assert_resumes_to(run)
    project.assert_two_processes_match(run)
    sharded = {"processes": 2, "hooks": [faults.fsdp_on_cpu(), faults.signal_in_step(3)]}
    assert project.train("sharded", **sharded).status == 143
    assert_same_run(project.train("sharded", "--resume", **sharded), run)

    # The worst evaluation is called the best, so that the run must go back to an earlier average.
    best = project.train("best", "--eval_steps", 2, "--load_best_model_at_end", "--greater_is_better").ok()
    losses = [line["eval_loss"] for line in best.log if "eval_loss" in line]
    assert best.metrics["loss"] == max(losses) != losses[-1]


def test_gradient_noise(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("language-model"), "Gradient noise")
    noisy = project.train("first", "--max_steps", 1).ok().weights
    quiet = train(tmp_path / "quiet", *project.flags, "--max_steps", 1).ok().weights
    noise = torch.cat([(noisy[name] - quiet[name]).flatten() for name in quiet]) / RATE
    assert noise.std() == pytest.approx(0.01, rel=0.05) and abs(noise.mean()) < 0.001
    run = project.train("whole").ok()
    project.assert_resumes_to(run)
    project.assert_two_processes_match(run)


def test_a_logged_value(tiny, tmp_path):
    run = Project(tmp_path, tiny.job("language-model"), "A logged value").train("whole").ok()
    norm = torch.cat([weight.flatten() for weight in run.weights.values()]).norm()
    assert run.steps[-1]["weight_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert len({line["weight_norm"] for line in run.steps}) == STEPS
    assert "<b>Training weight_norm</b>" in (run.folder / "report.html").read_text()


def test_a_new_flag(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("language-model"), "A new flag")
    run = project.train("whole", "--momentum", 0.9)
    assert_matches_plain_loop(run, tiny, "causal-lm", lambda model: sgd(model, momentum=0.9))
    project.assert_resumes_to(run, "--momentum", 0.9)
    project.assert_two_processes_match(run, "--momentum", 0.9)
    project.train("whole", "--resume", "--momentum", 0.5).refused("--momentum was 0.9 and is now 0.5")
    flags = ["--model", run.folder, "--momentum", 0.9]
    evaluate(tmp_path / "out", *flags, hooks=project.hooks).refused("a flag of train.py")
    assert "SGD's momentum" in python_in(project.folder, "train.py", "--help").ok().output


def python_in(checkout, *words):
    return shell(sys.executable, *words, cwd=checkout, env={"PYTHONPATH": str(checkout / "src")})


def test_deleting_a_task(tmp_path):
    needs("chat")
    copy = copy_checkout(tmp_path / "copy")
    shell("bash", "-ec", block_under("Deleting a task", "bash"), cwd=copy).ok()
    listed = python_in(copy, "train.py", "--help").ok().output
    assert {name for name in BUILT_IN_TASKS if name not in listed} == {"chat"}

    for name in BUILT_IN_TASKS.keys() - {"chat", "token-classification"}:
        stem = BUILT_IN_TASKS[name].stem
        for file in (f"src/evenstep/tasks/{stem}.py", f"recipes/{stem}.yaml"):
            (copy / file).unlink(missing_ok=True)
    listed = python_in(copy, "train.py", "--help").ok().output
    assert not re.search("causal-lm|seq2seq|text-classification|--prefix|--block_size|--augment", listed)
    # All test files are imported, and a few of their tests are run.
    chosen = "flags_page or links_lead or by_time or architecture or test_a_mistake_is_reported"
    assert " passed" in python_in(copy, "-m", "pytest", "-q", "-k", chosen).ok().output


def test_adding_a_task_is_adding_a_file(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("language-model"))
    source = (ROOT / "tests/support/tasks.py").read_text().split("\nclass Classifier")[0]
    source += "    @dataclass\n    class Options:\n        repeats: int = option(1, 'Of each text.')\n"
    file = project.folder / "src/evenstep/tasks/echo_lm.py"
    file.write_text(source.replace('row["text"]', '" ".join([row["text"]] * self.options.repeats)'))
    assert "--repeats" in python_in(project.folder, "train.py", "--task", "echo-lm", "--help").ok().output
    once, twice = (project.train(f"run-{n}", "--task", "echo-lm", "--repeats", n).ok() for n in (1, 2))
    assert twice.metrics["targets"] == 2 * once.metrics["targets"]


def test_make_test_survives_a_cloners_edits_and_sees_a_wrong_scale(tmp_path):
    copy = edited_checkout(tmp_path / "copy", "Adafactor")
    for path in (*copy.glob("src/evenstep/tasks/[a-z]*.py"), *copy.glob("examples/*.py")):
        path.unlink()  # their recipes are left behind
    (copy / "src/evenstep/my_model.py").write_text("def encode(text):\n    return text.lower()\n")
    source = (ROOT / "tests/support/tasks.py").read_text().split("\nclass CountingOneMore")[0]
    source = source.replace('row["text"]', 'my_model.encode(row["text"])')
    (copy / "src/evenstep/tasks/mine.py").write_text(f"from evenstep import my_model\n{source}")
    recipe = "task: mine\nmodel: distilbert/distilgpt2\ntrain_data: sample:notes.txt\n"
    (copy / "recipes/mine.yaml").write_text(recipe)

    command = ["-m", "pytest", "-v", *copy.glob("tests/test_*.py")]
    assert "5 passed" in (output := python_in(copy, *command).ok().output) and "[mine] PASSED" in output
    replace_in(copy / "train.py", "global_batch.count(name)", "global_batch.examples.lengths.size")
    assert "2 failed" in python_in(copy, *command, "-k", "mean_over_all_targets").output


def test_an_edited_optimizer_that_leaves_parameters_out_is_refused_unless_another_has_them(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("language-model"))
    replace_in(project.folder / "train.py", "SGD(groups, ", "SGD(groups[:1], ")
    project.train("run").refused("leaves out `transformer.h.0.ln_1.weight`", "--freeze")
    second = "    state['other'] = torch.optim.SGD([w for w in module.parameters() if w.ndim == 1])\n"
    replace_in(project.folder / "train.py", STATE, STATE + second)
    project.train("run").ok()


def test_renaming_the_project(tiny, tmp_path):
    copy = copy_checkout(tmp_path / "copy")
    shell(
        "bash", "-ec", "git init -q; git add .\n" + block_under("Renaming the project", "bash"), cwd=copy
    ).ok()
    flags = [*tiny.job("language-model"), *SHORT]
    task = ["--task", "tests/support/tasks.py:LanguageModel", "--output_dir", tmp_path / "renamed"]
    run = python_in(copy, "-X", "importtime", "train.py", *flags, *task)
    run.folder = tmp_path / "renamed"
    assert_same_run(run, train(tmp_path / "before", *flags).ok())
    assert "my_project.engine" in run.output and not re.search(r"\| +evenstep", run.output)
    assert (run.folder / "model/evenstep.json").exists()


def test_a_copy_that_is_not_the_installed_one_says_so(tmp_path):
    copy = copy_checkout(tmp_path / "copy")
    assert "pip install -e ." in shell(sys.executable, "train.py", "--help", cwd=copy).output
    assert "pip install" not in python_in(copy, "train.py", "--help").ok().output


STATE = "    scored = module  # the model that is evaluated, and written to model/\n"
STEP = '                progress.advance(batch, values["loss"], skipped)\n'


def test_any_named_state_and_any_scheduler_are_resumed(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("pictures"))
    script = project.folder / "train.py"
    one_cycle = "torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps)"
    replace_in(script, "get_scheduler(kind, optimizer, warmup_steps, total_steps)", one_cycle)
    setup = """
    state |= {"seen": {"by step": {}, "pair": (0, "a")}, "sums": [], "total": torch.zeros(())}
    average = torch.optim.swa_utils.AveragedModel(module.model, use_buffers=True)
    accelerator.register_for_checkpointing(average)
"""
    update = """
                state["seen"]["by step"][progress.step] = torch.rand(2, dtype=torch.float64)
                state["seen"]["pair"] = (state["seen"]["pair"][0] + 1, "a")
                state["sums"].append(values["loss"])
                state["total"] += values["loss"]
                average.update_parameters(module.model)
                values["drawn"] = sum(state["seen"]["by step"][n + 1].sum() for n in range(progress.step))
                values["counted"] = state["seen"]["pair"][0] + sum(state["sums"]) + state["total"]
                values["averaged"] = average.eval()(torch.ones(2, 1, 5, 5)).sum()
                values["momentum"] = optimizer.param_groups[1]["momentum"]
                optimizer.param_groups[0]["mine"] = optimizer.param_groups[0].get("mine", 0) + 1
                values["in_group"] = optimizer.param_groups[0]["mine"]
                folder.log.write({"step": progress.step, "own_entry": 1})
"""
    replace_in(script, STATE, STATE + setup)
    replace_in(script, STEP, STEP + update)
    whole = project.train("whole").ok()
    resumed = project.assert_resumes_to(whole)
    for key in ("drawn", "counted", "averaged", "momentum", "in_group", "learning_rate"):
        assert [line[key] for line in resumed.steps] == [line[key] for line in whole.steps], key
        assert len({line[key] for line in whole.steps}) >= STEPS - 1
    assert sum("own_entry" in line for line in resumed.log) == STEPS and "eval_loss" in resumed.log[-1]

    replace_in(script, '"total": torch.zeros(())', '"total": 0.0')
    project.train("number").refused("`state['total']` can't be resumed")
    replace_in(script, '"total": 0.0', '"total": [nn.Linear(1, 1)]')
    project.train("nested").refused("`state['total']` can't be resumed")


def test_a_deep_copy_of_the_model_normalizes_by_its_own_statistics(tiny):
    config = read_config("train", tiny.job("pictures"))
    model = build_on_cpu(make_task(config), config).model.eval()
    average, pixels = deepcopy(model), torch.rand(2, 1, 5, 5)
    before = average(pixels)
    model[1].running_mean += 1
    assert torch.equal(average(pixels), before) and not torch.equal(model(pixels), before)


def test_state_that_a_checkpoint_lacks_is_refused(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("language-model"), "An EMA")
    assert train(project.folder / "run", *project.flags, hooks=[faults.signal_in_step(3)]).status == 143
    project.train("run", "--resume").refused("has no `ema`", "delete `made_from`")
    edit(project.folder / "run/run.json", '"made_from"', '"deleted"')
    assert "starts from its initial value" in project.train("run", "--resume").ok().output


def test_a_communication_hook_of_ones_own_is_used(tiny, tmp_path):
    project = Project(tmp_path, tiny.job("language-model"))
    hook = "comm_hook=__import__('accelerate').DDPCommunicationHookType.FP16, find_unused_parameters=True"
    replace_in(project.folder / "train.py", "find_unused_parameters=True", hook)
    rounded, exact = project.train("run", processes=2).ok(), train(tmp_path / "exact", *project.flags).ok()
    assert rounded.steps[0]["grad_norm"] != exact.steps[0]["grad_norm"]
    assert rounded.steps[0]["grad_norm"] == pytest.approx(exact.steps[0]["grad_norm"], rel=1e-2)
    assert "speeds aren't measured" in rounded.output
