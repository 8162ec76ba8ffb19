"""Generation on XLA's CPU device."""

import re

from tests.support.jobs import assert_same_predictions, needs
from tests.support.launch import evaluate
from tests.support.on_xla import needs_xla, on_xla
from tests.support.talkers import talker

pytestmark = needs_xla

ROW_BY_ROW = ("--generation_settings", "encoder_no_repeat_ngram_size=2")


def took(run, what):
    return int(re.search(rf"^{run.folder.name} took (\d+) {what}", run.output, re.MULTILINE)[1])


def test_decoding_matches_the_cpu_in_few_compiles_or_says_that_it_is_on_the_host(tiny, tmp_path):
    def job(task, kind, rows, new_tokens, *flags):
        model = talker(tmp_path / f"model-{kind}", needs(task), kind)
        data = ["--eval_data", tiny.data(task, rows), "--max_new_tokens", new_tokens]
        return ["--task", task, "--model", model, *data, *flags]

    # A job reuses the graphs of those before it. The first compiles what any evaluation needs.
    jobs = {
        "mamba": job("chat", "mamba", 3, 4),
        # Truncated rows fill whole micro-batches, whose masks transformers would drop.
        "t5-200": job("seq2seq", "t5", 200, 12, "--max_length", 10),
        "t5-20": job("seq2seq", "t5", 20, 4),
        "llama-200": job("chat", "llama", 200, 12),
        "llama-20": job("chat", "llama", 20, 4),
        "beams": job("seq2seq", "m2m_100", 3, 12, "--num_beams", 2, *ROW_BY_ROW),  # NLLB's architecture
    }
    runs = on_xla(tmp_path, {name: ["eval", *flags] for name, flags in jobs.items()})
    for name, run in runs.items():
        assert_same_predictions(run, evaluate(tmp_path / f"cpu-{name}", *jobs[name]).ok())
        assert name == "mamba" or len({line["prediction"] for line in run.predictions}) > 2

    for few, many in ((runs[f"{kind}-20"], runs[f"{kind}-200"]) for kind in ("t5", "llama")):
        assert took(many, "compiles") <= took(few, "compiles") <= 3
        # Four micro-batches of 12 tokens against one of 4.
        assert took(many, "graphs") - took(few, "graphs") == 4 * 12 - 4
    assert took(runs["beams"], "compiles") <= 5
    (line,) = re.findall("decodes on the host.*", runs["mamba"].output)
    assert "the model has no static cache" in line and took(runs["mamba"], "graphs") < 6
