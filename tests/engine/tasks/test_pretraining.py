"""A language model from scratch, and continuing prompts with it."""

import json

import pytest
import torch
import transformers
from tokenizers import AddedToken

from evenstep.bases.embedding import take_vocabulary
from tests.support.jobs import EXACT, make_tokenizer, needs
from tests.support.launch import evaluate, train

SHAPE = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.5}


def test_the_vocabulary_is_the_tokenizers_and_prompts_are_continued(tiny, tmp_path):
    (shape := tmp_path / "shape").mkdir()
    (shape / "config.json").write_text(json.dumps(SHAPE))
    job = "--task", needs("causal-lm"), "--model", shape, "--from_scratch", *EXACT, "--max_steps", 2
    job += "--train_data", tiny.data("causal-lm", 30), "--block_size", 8
    train(tmp_path / "run", *job).refused("no tokenizer files", "--tokenizer_name")
    (tokenizer := make_tokenizer()).add_tokens([AddedToken("a", single_word=True)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    run = train(tmp_path / "run", *job, "--tokenizer_name", tmp_path / "tokenizer").ok()
    (tmp_path / "tokenizer").rename(tmp_path / "gone")

    model = transformers.AutoModelForCausalLM.from_pretrained(run.folder / "model")
    assert model.config.vocab_size == len(tokenizer) == len(run.weights["lm_head.weight"])
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (1, [1])
    assert run.weights["model.embed_tokens.weight"][1].any()  # the end token isn't taken for padding
    assert evaluate(tmp_path / "again", "--model", run.folder).ok().predictions == run.predictions

    prompts = ["sun", "rain hill road boat tree", "salt door", "milk " * 40]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    flags = "--model", run.folder, "--eval_data", tmp_path / "prompts.txt", "--max_new_tokens", 5
    lines = evaluate(tmp_path / "new", *flags, processes=2).ok().predictions
    for prompt, line in zip(prompts, lines, strict=True):
        ids = tokenizer(prompt)["input_ids"][-27:]
        new = model.generate(torch.tensor([ids]), max_new_tokens=5, do_sample=False)[0, len(ids) :]
        assert line["prediction"].split() == tokenizer.decode(new, skip_special_tokens=True).split()
    assert any(line["prediction"].startswith(" ") for line in lines)


@pytest.mark.parametrize(("kind", "first"), [("t5", 0), ("bart", 1)])
def test_a_decoders_first_token_keeps_its_meaning(kind, first):
    """T5 begins with the padding token, and BART with the end token."""
    config = transformers.AutoConfig.for_model(
        kind, **({"decoder_start_token_id": 7, "pad_token_id": 7} if kind == "t5" else {})
    )
    take_vocabulary(config, tokenizer := make_tokenizer(pad_token="<pad>"), causal=False)
    assert (config.decoder_start_token_id, config.pad_token_id, config.vocab_size) == (
        first,
        0,
        len(tokenizer),
    )
