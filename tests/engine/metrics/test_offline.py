import math
import random

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from sklearn import metrics as sk

from evenstep.lib.errors import UserError
from evenstep.lib.metrics import load_metric

CLASS_SCORES = {
    "accuracy": sk.accuracy_score,
    "f1": lambda *rows: sk.f1_score(*rows, average="macro", zero_division=0),
    "f1_micro": lambda *rows: sk.f1_score(*rows, average="micro", zero_division=0),
    "precision": lambda *rows: sk.precision_score(*rows, average="macro", zero_division=0),
    "recall": lambda *rows: sk.recall_score(*rows, average="macro", zero_division=0),
    "matthews_correlation": sk.matthews_corrcoef,
}
NUMBER_SCORES = {
    "pearson": lambda *rows: stats.pearsonr(*rows).statistic,
    "spearman": lambda *rows: stats.spearmanr(*rows).statistic,
    "mse": sk.mean_squared_error,
    "mae": sk.mean_absolute_error,
}
GENERATED = ["Der Hund läuft über die Wiese.", "", "Wir essen heute um acht Uhr zu Abend, glaube ich."]
REFERENCES = ["Der Hund rennt über die grüne Wiese.", "Guten Tag!", "Wir essen heute um acht Uhr zu Abend."]


@pytest.mark.parametrize("name", CLASS_SCORES)
def test_classes_agree_with_scikit_learn(name):
    rng = random.Random(0)
    true = [rng.randrange(5) for _ in range(61)]
    predicted = [label if label < 4 and rng.random() < 0.6 else rng.randrange(4) for label in true]
    result = load_metric(name)(predicted, true)
    assert result == {name: pytest.approx(CLASS_SCORES[name](true, predicted))}
    assert type(result[name]) is float


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("accuracy", 1 / 4),
        ("precision", (1 + 1 / 2) / 2),
        ("recall", (2 / 3 + 1 / 2) / 2),
        ("f1", (4 / 5 + 1 / 2) / 2),
        ("f1_micro", 6 / 9),
        ("matthews_correlation", (2 / math.sqrt(12) + 0) / 2),
    ],
)
def test_multi_label(name, expected):
    predicted, true = [[1, 1], [1, 0], [0, 0], [0, 1]], [[1, 1], [1, 1], [1, 0], [0, 0]]
    assert load_metric(name)(predicted, true) == {name: pytest.approx(expected)}


def test_multi_label_with_one_label_scores_its_presence():
    assert load_metric("recall")([[1], [0], [0]], [[1], [1], [0]]) == {"recall": 0.5}


@pytest.mark.parametrize("name", NUMBER_SCORES)
def test_numbers_agree_with_scikit_learn_and_scipy(name):
    rng = random.Random(0)
    true = [[rng.random() for _ in range(23)] for _ in range(3)]
    predicted = [[value + rng.random() for value in column] for column in true]
    expected = [NUMBER_SCORES[name](*columns) for columns in zip(true, predicted)]
    metric = load_metric(name)
    assert metric(predicted[0], true[0]) == {name: pytest.approx(expected[0], rel=1e-12)}
    rows = [[list(row) for row in zip(*columns)] for columns in (predicted, true)]
    assert metric(*rows) == {name: pytest.approx(sum(expected) / 3, rel=1e-12)}


def test_numbers_keep_double_precision():
    assert load_metric("mae")([1, 1e9 + 0.5], [1, 1e9]) == {"mae": 0.25}


@pytest.mark.parametrize("name", ["pearson", "spearman", "matthews_correlation"])
@pytest.mark.parametrize("rows", [([1], [2]), ([1, 1, 1], [0, 1, 2]), ([0, 1, 2], [1, 1, 1]), ([], [])])
def test_undefined_correlation_is_left_out(name, rows):
    assert load_metric(name)(*rows) == {}


def test_constant_column_is_left_out_of_the_mean():
    result = load_metric("pearson")([[1, 5], [2, 5], [3, 5]], [[6, 1], [4, 2], [2, 3]])
    assert result == {"pearson": pytest.approx(-1)}


@pytest.mark.parametrize("name", NUMBER_SCORES)
def test_diverged_predictions_give_no_score(name):
    assert load_metric(name)([math.nan, 1.0, 2.0], [0.0, 1.0, 2.0]) == {}


@pytest.mark.parametrize(
    ("name", "score"), [("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)]
)
def test_translations_agree_with_sacrebleu(name, score):
    assert load_metric(name)(GENERATED, REFERENCES) == {name: score(GENERATED, [REFERENCES]).score}


def test_rouge_agrees_with_rouge_score_where_that_keeps_every_letter():
    spelled_out = str.maketrans({"ä": "ae", "ü": "ue"})
    names = ["rouge1", "rouge2", "rougeL"]
    rows = [
        RougeScorer(names).score(*(text.translate(spelled_out) for text in pair))
        for pair in zip(REFERENCES, GENERATED)
    ]
    expected = {name: sum(row[name].fmeasure for row in rows) / 3 for name in names}
    assert load_metric("rouge")(GENERATED, REFERENCES) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [(["Кот спит дома"], ["кот спит днём"]), (["我喝茶"], ["我喝水"])])
def test_rouge_reads_other_scripts(rows):
    assert load_metric("rouge")(*rows) == pytest.approx({"rouge1": 2 / 3, "rouge2": 1 / 2, "rougeL": 2 / 3})


@pytest.mark.parametrize("first", ["B", "I"], ids=["IOB2", "IOB1"])
def test_seqeval_counts_whole_entities(first):
    true = [[f"{first}-PER", "I-PER", "O", f"{first}-LOC"], [], [f"{first}-LOC", "B-LOC"]]
    predicted = [[f"{first}-PER", "I-PER", "O", f"{first}-LOC"], [], [f"{first}-LOC", "I-LOC"]]
    expected = {"precision": 2 / 3, "recall": 2 / 4, "f1": 4 / 7, "accuracy": 5 / 6}
    assert load_metric("seqeval")(predicted, true) == pytest.approx(expected)


@pytest.mark.parametrize("rows", [("दिल मिला", "दाल मेला"), ("má", "mà")])
def test_rouge_tells_words_apart_by_their_marks(rows):
    assert set(load_metric("rouge")([rows[0]], [rows[1]]).values()) == {0}
    assert load_metric("rouge")([rows[0]], [rows[0]])["rouge1"] == 1


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [("今天下午的天气非常好。", "zh"), ("きょうはいいてんきですね", "char"), ("วันนี้อากาศดีมาก", "char")],
)
def test_bleu_reads_scripts_without_spaces(text, tokenizer):
    assert load_metric("bleu")([text], [text]) == {"bleu": pytest.approx(100)}
    expected = sacrebleu.corpus_bleu([text[2:]], [[text]], tokenize=tokenizer).score
    assert load_metric("bleu")([text[2:]], [text]) == {"bleu": expected} and 0 < expected < 100


@pytest.mark.parametrize(
    "scheme", ["B-X I-X E-X S-X", "B-X I-X L-X U-X", "B-X M-X E-X S-X", "B_X I_X I_X B_X", "X-B X-I X-E X-S"]
)
def test_the_same_entities_score_alike_in_any_scheme(scheme):
    begin, inside, end, single = scheme.split()
    true, predicted = [[begin, inside, end, "O", single]], [[begin, end, "O", "O", single]]
    scores = load_metric("seqeval")(predicted, true)
    assert (scores["precision"], scores["recall"], scores["f1"]) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("tags", ["DT NN IN .", "0 1 2 3", "LABEL_0 LABEL_1 LABEL_2 LABEL_3"])
def test_tags_without_a_scheme_have_no_entity_score(tags):
    a, b, c, d = tags.split()
    assert load_metric("seqeval")([[a, b, c, d]], [[a, b, b, d]]) == {"accuracy": 0.75}


def test_seqeval_with_nothing_to_find():
    metric = load_metric("seqeval")
    assert metric([["O"]], [["O"]]) == {"precision": 0, "recall": 0, "f1": 0, "accuracy": 1}
    assert metric([[]], [[]]) == {}


def test_nothing_is_printed(recwarn, caplog, capfd):
    assert load_metric("precision")([0] * 30, list(range(30))) == {"precision": pytest.approx(1 / 900)}
    assert load_metric("bleu")(["a b c d ."] * 100, ["a b c d ."] * 100) == {"bleu": pytest.approx(100)}
    assert (list(recwarn), caplog.text, tuple(capfd.readouterr())) == ([], "", ("", ""))


def test_wer_counts_edits_over_all_reference_words():
    assert load_metric("wer")(["a b c", "", "x y"], ["a c", "d e f", "x z"]) == {"wer": pytest.approx(5 / 7)}


@pytest.mark.parametrize(
    ("scores", "true", "area"),
    [
        ([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1], 3 / 4),
        ([[-2.0], [1.0], [0.0]], [[0.0], [1.0], [1.0]], 1),
        ([[0.9, 0.1], [0.6, 0.4], [0.65, 0.35], [0.2, 0.8]], [0, 0, 1, 1], 3 / 4),
        ([[0.8, 0.1, 0.1], [0.1, 0.05, 0.85]], [0, 1], (1 + 0) / 2),  # no row has the third class
        ([[0.9, 0.2], [0.1, 0.7], [0.5, 0.8]], [[1, 0], [0, 1], [1, 0]], (1 + 1 / 2) / 2),
        ([0.1, 0.4], [1, 1], None),
    ],
)
def test_roc_auc_is_the_fraction_of_pairs_in_order(scores, true, area):
    assert load_metric("roc_auc")(scores, true).get("roc_auc") == area


def test_an_image_is_scored_by_its_pixels():
    assert load_metric("mae")([[[1, 2], [3, 4]]], [[[1, 2], [3, 0]]]) == {"mae": 1}


def test_tags_in_tuples_are_scored_word_by_word():
    assert load_metric("seqeval")([("O", "O")], [("O", "B-X")])["accuracy"] == 0.5


def test_predictions_and_labels_must_pair_up():
    with pytest.raises(UserError, match="1 predictions for 2 labels"):
        load_metric("rouge")(["a"], ["a", "b"])
