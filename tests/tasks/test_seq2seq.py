from evenstep.flags import read_config
from evenstep.tasks import make_task
from tests.support.launch import train


def test_the_prefix_goes_before_the_source_and_stays_with_the_model(tiny, tmp_path):
    train(tmp_path, *tiny.job("seq2seq"), "--prefix", "salt ", "--max_steps", 1).ok()
    task = make_task(read_config("eval", ["--model", str(tmp_path / "model")]))
    example = task.encode({"text": "sun", "label": "rain hill"})
    assert (task.show(example.data), example.targets) == ("salt sun </s> -> [[rain hill </s>]]", 3)
