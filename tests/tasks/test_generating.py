import pytest
import sacrebleu
import torch
import transformers

from tests.support.launch import read_lines, train


@pytest.mark.parametrize(("task", "beams"), [("seq2seq", 1), ("seq2seq", 3), ("chat", 1)])
def test_generation_matches_one_row_at_a_time(tiny, tmp_path, task, beams):
    flags = [
        *tiny.job(task),
        "--num_beams",
        beams,
        *["--prefix", "salt "] * (task == "seq2seq"),
        "--max_steps",
        60,
        "--learning_rate",
        0.02,
    ]
    flags += ["--train_data", tiny.data(task, 7, 1), "--dropout", 0]  # so that it has something to say
    run = train(tmp_path, *flags, "--metrics", "bleu", "chrf", processes=2).ok()
    auto = transformers.AutoModelForCausalLM if task == "chat" else transformers.AutoModelForSeq2SeqLM
    model, tokenizer = (
        auto.from_pretrained(tmp_path / "model"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model"),
    )
    texts, cut_off = [], 0
    for row in read_lines(tiny.data(task, 7, 1)):
        if task == "chat":
            prompt = tokenizer.apply_chat_template(
                row["messages"][:-1], tokenize=False, add_generation_prompt=True
            )
        ids = torch.tensor([tokenizer(prompt if task == "chat" else "salt " + row["source"])["input_ids"]])
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, num_beams=beams)[0]
        new = new[ids.shape[1] if task == "chat" else 1 :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
        cut_off += len(new) == 6
    assert [line["prediction"] for line in run.predictions] == texts and any(texts)
    references = [[line["label"] for line in run.predictions]]
    assert run.metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
    assert run.metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
    assert run.metrics["hit_length_limit"] == cut_off
