import pytest

from evenstep.errors import UserError
from evenstep.readers.values import ClassName
from evenstep.tasks.shared.labels import LabelMap, choose_labels


def test_whole_numbers_index_a_models_classes_unless_those_are_numbers():
    assert [LabelMap(["NEG", "POS"]).find(label) for label in (1, "NEG", ClassName("good", 1), 2)] == [
        1,
        0,
        1,
        None,
    ]
    assert [LabelMap(["1", "2", "3"]).find(label) for label in (1, 3, 0)] == [0, 2, None]
    assert choose_labels({0, 1}, None, ["NEG", "POS"]) == ["NEG", "POS"]
    assert choose_labels({"b", "a"}, None, ["NEG", "POS"]) == ["a", "b"]
    with pytest.raises(UserError, match="only by case"):
        LabelMap(["good", "bad"]).number("Good", {})
