"""Whatever request to the Hub fails, a model opens as it is or not at all."""

import json
import shutil
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from evenstep.config import Config
from evenstep.lib.errors import UserError
from evenstep.lib.model_files import ModelFiles
from evenstep.lib.storage import read_model_notes
from tests.support import faults
from tests.support.hub import DROP, HANG, Hub
from tests.support.jobs import EXACT, make_model
from tests.support.launch import evaluate, train
from tests.support.tasks import LanguageModel

NO_WAITS = {"huggingface_hub.utils._http.time": SimpleNamespace(sleep=int)}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """A model that would also load, but as another, without any one of its optional files."""
    folder = shutil.copytree(tiny.model("llama"), tmp_path_factory.mktemp("hub") / "model")
    transformers.GenerationConfig(eos_token_id=[1, 3], repetition_penalty=1.5).save_pretrained(folder)
    (folder / "evenstep.json").write_text(json.dumps({"format": 2, "flags": {"max_length": 7}}))
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": 25}))
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    torch.manual_seed(1)
    torch.save(make_model("llama")[0].state_dict(), folder / "pytorch_model.bin")
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """It has the model us/tiny. `start()` is as a new process, and `start(cold=True)` on a new machine."""
    hub, caches = Hub(), (tmp_path / f"cache-{number}" for number in count())

    def start(cold=False):
        hub.cache = next(caches) if cold else hub.cache
        for name, value in (hub.settings(hub.cache) | NO_WAITS | {"evenstep.lib.hub.UNANSWERED": {}}).items():
            monkeypatch.setattr(name, value)
        hub.requests.clear()

    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "1")
    hub.upload("us/tiny", folder)
    hub.start = start
    start(cold=True)
    yield hub
    hub.close()


def opened(name):
    """All that a run takes from a model's files."""
    notes, files = read_model_notes(str(name)), ModelFiles(Config(), str(name))
    tokenizer, model = files.load_tokenizer(None), files.load(transformers.AutoModelForCausalLM, files.base)
    model = peft.PeftModel.from_pretrained(model, files.source) if files.is_adapter else model
    ends = [one.eos_token_id for one in (files.load_generation_config(), model.generation_config)]
    logits = model(torch.tensor([[7, 8, 9]])).logits.tolist()
    return notes, tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.eos_token, ends, logits


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_file_that_fails_once_is_fetched_again_and_one_that_keeps_failing_stops_the_run(hub, folder):
    expected = opened(folder)
    for file in sorted(hub.commits[hub.main["us/tiny"]].keys() - {"pytorch_model.bin"}):
        hub.start(cold=True)
        hub.fail(f"/{file}", 503)
        with pytest.raises(UserError, match=f"{file}.*503.*Try again"):
            opened("us/tiny")
        hub.fail(f"/{file}", 429, times=1)
        assert opened("us/tiny") == expected and not hub.times, file
    assert not [path for path in hub.requests if path.endswith(".bin")]


def test_a_listing_that_fails_or_a_file_that_isnt_there_changes_nothing(hub, folder):
    for part, times in [("/revision/", 1), ("/tree/", 99), ("/tree/", 1), ("special_tokens_map.json", 99)]:
        hub.start(cold=True)
        hub.fail(part, 429, times)
        assert opened("us/tiny") == opened(folder), part


def test_an_adapter_is_never_taken_for_a_whole_model_or_opened_in_part(hub, folder, tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("us/tiny"), lora).save_pretrained(
        adapter := tmp_path / "adapter"
    )
    transformers.GenerationConfig(eos_token_id=[1, 4]).save_pretrained(adapter)
    hub.upload("us/adapter", adapter)
    expected = opened(adapter)
    for part in ("adapter_config.json", "adapter/tree/", "adapter/revision/", "generation_config.json"):
        for times in (1, 99):
            hub.start(cold=True)
            hub.fail(part, 429, times)
            with suppress(*[UserError] if times > 1 else []):
                assert opened("us/adapter") == expected, part


@pytest.mark.parametrize("fault", [DROP, HANG, 503, "refused", "offline"])
def test_a_cached_model_opens_without_the_hub_and_without_asking_for_each_file(
    hub, folder, monkeypatch, fault
):
    opened("us/tiny")
    hub.start()
    hub.fail("", fault)
    waits = []
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setattr("evenstep.lib.hub.TIMEOUT", 0.2 if fault == HANG else 10)
    if fault == "refused":
        hub.close()
    if fault == "offline":
        go_offline(monkeypatch)
    assert opened("us/tiny") == opened(folder)
    assert len(set(hub.requests)) <= 1 and sum(waits) == (3 if fault == 503 else 0)

    (file,) = hub.cache.glob("*/snapshots/*/generation_config.json")
    file.unlink()
    with pytest.raises(UserError, match="generation_config.json"):
        opened("us/tiny")


def test_a_stale_cache_doesnt_stand_in_for_a_file_that_fails(hub, folder, tmp_path):
    opened("us/tiny")
    newer = shutil.copytree(folder, tmp_path / "newer")
    (newer / "evenstep.json").write_text(json.dumps({"format": 2, "flags": {"max_length": 9}}))
    hub.upload("us/tiny", newer)
    hub.fail("/revision/", 429, times=1)
    assert read_model_notes("us/tiny")["flags"] == {"max_length": 9}
    hub.fail("chat_template.jinja", 503)
    with pytest.raises(UserError, match="chat_template.jinja"):
        opened("us/tiny")


def test_a_shard_that_fails_stops_the_run_and_is_cached_once_it_doesnt(hub, folder, tmp_path):
    sharded = shutil.copytree(folder, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(sharded, max_shard_size="6KB")
    hub.upload("us/tiny", sharded)
    for part in ("index.json", "model-00002"):
        hub.fail(part, 503)
        with pytest.raises(UserError, match="503.*Try again"):
            opened("us/tiny")
    for times in (0, 99):
        hub.fail("", DROP, times)
        assert opened("us/tiny") == opened(sharded)


def test_what_transformers_cached_opens_only_on_the_users_word(hub, monkeypatch):
    for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        auto.from_pretrained("us/tiny")
    hub.fail("", DROP)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE=1"):
        opened("us/tiny")
    hub.mend()
    warnings = []
    monkeypatch.setattr("evenstep.lib.hub.logger.warning", warnings.append)
    go_offline(monkeypatch)
    assert opened("us/tiny")[0] == {}
    assert len(warnings) == 1 and "evenstep.json" in warnings[0]


def test_a_teachers_tokenizer_is_compared_unless_it_has_none(hub, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("evenstep.bases.pretrained.Pretrained.load_frozen", lambda task, name: name)
    task = LanguageModel(Config(model=str(tiny.model("llama"))))
    teacher = tmp_path / "teacher"
    shutil.copytree(tiny.model("llama"), teacher, ignore=shutil.ignore_patterns("tokenizer*"))
    hub.upload("us/bare", teacher)
    assert task.load_frozen("us/bare") == "us/bare"

    other = (tiny.model("llama") / "tokenizer.json").read_text().replace('"sun"', '"x"')
    (teacher / "tokenizer.json").write_text(other.replace('"rain"', '"sun"'))
    hub.upload("us/teacher", teacher)
    hub.fail("tokenizer.json", 503)
    with pytest.raises(UserError, match="tokenizer.json.*503"):
        task.load_frozen("us/teacher")
    hub.mend()
    with pytest.raises(UserError, match="another tokenizer"):
        task.load_frozen("us/teacher")


def test_each_refusal_of_the_hub_has_its_own_fix(hub):
    with pytest.raises(UserError, match="us/typo.*doesn't have it.*--model.*hf auth login"):
        opened("us/typo")
    with pytest.raises(UserError, match="v9.*Check --revision"):
        ModelFiles(Config(revision="v9"), "us/tiny")
    hub.fail("", 403)
    assert read_model_notes("resnet18") == {}  # to a task of one's own, --model may mean something else
    hub.fail("/resolve/", 403, code="GatedRepo")
    with pytest.raises(UserError, match="gated.*/us/tiny.*hf auth login"):
        opened("us/tiny")


def test_eval_py_gives_the_runs_score_or_stops(hub, tiny, tmp_path):
    flags = [*tiny.job("text-classification"), *EXACT, "--max_length", 4, "--max_steps", 1]
    run = train(tmp_path / "run", *flags).ok()
    hub.upload("us/trained", run.folder / "model")
    hooks = [faults.replace(*setting) for setting in (hub.settings(hub.cache) | NO_WAITS).items()]
    flags = ["--model", "us/trained", "--eval_data", tiny.data("text-classification", 7, 1)]

    hub.fail("evenstep.json", 503)
    evaluate(tmp_path / "stopped", *flags, hooks=hooks).refused("evenstep.json", "503", "Try again")
    for name, *fault in [("limited", "evenstep.json", 429, 1), ("cut off", "", DROP)]:
        hub.fail(*fault)
        scored = evaluate(tmp_path / name, *flags, hooks=hooks).ok()
        assert scored.metrics["loss"] == pytest.approx(run.metrics["loss"], rel=1e-4)
    assert scored.output.count(hub.main["us/trained"]) == 1  # it says which commit it fell back on
