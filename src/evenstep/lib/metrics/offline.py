"""The built-in metrics. Each imports the library behind it only when it computes."""

import unicodedata
from collections.abc import Callable
from statistics import fmean

import numpy as np

from evenstep.lib.metrics.inputs import INPUTS_OF
from evenstep.lib.metrics.units import WORD, bleu_tokenizer, has_scheme, in_bioes


def score_offline(name: str, predictions: list, references: list) -> dict[str, float]:
    match INPUTS_OF[name].kind:
        case "classes":
            dtype = np.int8 if np.ndim(references[0]) else np.int64  # a row may have thousands of flags
            return {name: score_classes(name, *np.array([predictions, references], dtype))}
        case "numbers":
            return {name: score_numbers(name, *np.array([predictions, references], float))}
        case "scores":
            return {name: roc_auc(np.array(predictions), np.array(references))}
        case "texts":
            return score_texts(name, list(predictions), list(references))
    return score_tags(list(map(list, predictions)), list(map(list, references)))


def score_classes(name: str, predicted: np.ndarray, true: np.ndarray) -> float:
    from sklearn import metrics

    if name == "accuracy":
        return metrics.accuracy_score(true, predicted)
    if name == "matthews_correlation":
        return mean_correlation(metrics.matthews_corrcoef, true, predicted)
    score, _, average = name.partition("_")
    if true.shape[1:] == (1,):  # scikit-learn would read one label as the two classes 0 and 1.
        average = "binary"
    return getattr(metrics, f"{score}_score")(true, predicted, average=average or "macro", zero_division=0)


def roc_auc(scores: np.ndarray, true: np.ndarray) -> float:
    """Each class against the rest, averaged over those that some rows have and others lack."""
    from sklearn.metrics import roc_auc_score

    if scores.size != true.size:  # class numbers. Of two classes, the first is only the second's mirror
        first = int(scores.shape[1] == 2)
        scores, true = scores[:, first:], true[:, None] == np.arange(first, scores.shape[1])
    columns = zip(true.reshape(len(true), -1).T, scores.reshape(len(true), -1).T)
    areas = [roc_auc_score(x, y) for x, y in columns if x.any() and not x.all() and np.isfinite(y).all()]
    return fmean(areas) if areas else np.nan


def score_numbers(name: str, predicted: np.ndarray, true: np.ndarray) -> float:
    if name in ("mse", "mae"):  # not scikit-learn's, which raise on the NaN that a diverged model predicts
        return (np.square if name == "mse" else np.abs)(predicted - true).mean()
    from scipy import stats

    test = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}[name]
    return mean_correlation(lambda x, y: test(x, y).statistic, true, predicted)


def mean_correlation(correlate: Callable[..., float], true: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the columns that have a correlation, which a constant one has not; NaN if none has."""
    columns = zip(true.reshape(len(true), -1).T, predicted.reshape(len(true), -1).T)
    values = [correlate(x, y) for x, y in columns if np.ptp(x) != 0 and np.ptp(y) != 0]
    return float(np.mean(values)) if values else np.nan


def score_texts(name: str, predictions: list[str], references: list[str]) -> dict[str, float]:
    """Corpus BLEU or chrF to 100, from sacrebleu; jiwer's WER; or the mean ROUGE F-measures, unstemmed."""
    if name == "wer":
        from jiwer import wer

        return {name: wer(references, predictions)}
    if name != "rouge":
        from sacrebleu import BLEU, CHRF

        # With `force`, text that is already tokenized gets no warning.
        corpus = BLEU(force=True, tokenize=bleu_tokenizer(references)) if name == "bleu" else CHRF()
        return {name: corpus.corpus_score(predictions, [references]).score}
    from rouge_score.rouge_scorer import RougeScorer

    names = ["rouge1", "rouge2", "rougeL"]
    scorer = RougeScorer(names, tokenizer=RougeTokenizer())
    rows = [scorer.score(true, predicted) for predicted, true in zip(predictions, references)]
    return {name: fmean(row[name].fmeasure for row in rows) for name in names}


class RougeTokenizer:
    """Splits ASCII text as rouge_score does. That drops every other letter, and this keeps them."""

    def tokenize(self, text: str) -> list[str]:
        return WORD.findall(unicodedata.normalize("NFC", text.lower()))


def score_tags(predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
    """The accuracy of words and, if the tags mark entities, their scores as conlleval has them."""
    from seqeval.metrics.sequence_labeling import accuracy_score, precision_recall_fscore_support

    if not any(references):
        return {}
    accuracy = {"accuracy": accuracy_score(references, predictions)}
    if not has_scheme({tag for tags in (*references, *predictions) for tag in tags}):
        return accuracy
    true, predicted = ([list(map(in_bioes, tags)) for tags in rows] for rows in (references, predictions))
    precision, recall, f1, _ = precision_recall_fscore_support(
        true, predicted, average="micro", zero_division=0
    )
    return {"f1": f1, "precision": precision, "recall": recall} | accuracy
