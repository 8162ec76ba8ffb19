"""Tiny random models whose text differs from row to row, so that a mistake in decoding shows."""

from tests.support.encoding import saved
from tests.support.jobs import TEMPLATE, make_tokenizer
from tests.support.tiny_models import tiny_model


def talker(folder, task, kind, **settings):
    tokenizer = make_tokenizer(
        "$A </s>" if task == "seq2seq" else "$A", pad_token="<pad>", chat_template=TEMPLATE
    )
    model = tiny_model(task, kind, vocab_size=len(tokenizer), **settings)
    if task == "seq2seq":  # as it is drawn, it would only repeat its first token
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and name.endswith(("o.weight", "out_proj.weight")):
                weight.data *= 4
    return saved(folder, tokenizer, model)
