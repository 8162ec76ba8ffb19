"""The built-in evaluate modules. Each imports the library behind it only when it computes."""

import re
from collections.abc import Callable
from statistics import fmean
from typing import Any

import evaluate
import numpy as np
from datasets import Features, List, Value

CHUNK_TAG = re.compile(r"[BIO]|[BIES]-.*")


def info(description: str, *row_types: Any) -> evaluate.MetricInfo:
    """Describes a module whose predictions and references are both of one of `row_types`."""
    features = [Features({"predictions": row_type, "references": row_type}) for row_type in row_types]
    return evaluate.MetricInfo(description=description, citation="", features=features)


class Classification(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return info("The score of classes that config_name names.", Value("int64"), List(Value("int64")))

    def _compute(self, predictions: list, references: list) -> dict[str, float]:
        from sklearn import metrics

        name, predicted, true = self.config_name, np.array(predictions), np.array(references)
        if name == "accuracy":
            return {name: metrics.accuracy_score(true, predicted)}
        if name == "matthews_correlation":
            return {name: mean_correlation(metrics.matthews_corrcoef, true, predicted)}
        score, average = {
            "f1": (metrics.f1_score, "macro"),
            "f1_micro": (metrics.f1_score, "micro"),
            "precision": (metrics.precision_score, "macro"),
            "recall": (metrics.recall_score, "macro"),
        }[name]
        if true.shape[1:] == (1,):  # scikit-learn would read one label as the two classes 0 and 1.
            average = "binary"
        return {name: score(true, predicted, average=average, zero_division=0)}


class Regression(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return info("The score of numbers that config_name names.", Value("float64"), List(Value("float64")))

    def _compute(self, predictions: list, references: list) -> dict[str, float]:
        name, predicted, true = self.config_name, np.array(predictions), np.array(references)
        # Not scikit-learn's, which raise on the NaN that a diverged model predicts.
        if name == "mse":
            return {name: np.square(predicted - true).mean()}
        if name == "mae":
            return {name: np.abs(predicted - true).mean()}

        from scipy import stats

        test = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}[name]
        return {name: mean_correlation(lambda x, y: test(x, y).statistic, true, predicted)}


def mean_correlation(correlate: Callable[..., float], true: np.ndarray, predicted: np.ndarray) -> float:
    """The mean over the columns that have a correlation, which a constant one has not; NaN if none has."""
    columns = zip(true.reshape(len(true), -1).T, predicted.reshape(len(true), -1).T)
    values = [correlate(x, y) for x, y in columns if np.ptp(x) != 0 and np.ptp(y) != 0]
    return float(np.mean(values)) if values else np.nan


class Bleu(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return info("Corpus BLEU from 0 to 100, with sacrebleu's defaults.", Value("string"))

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        from sacrebleu import BLEU

        # force only silences the warning about text that looks tokenized.
        return {"bleu": BLEU(force=True).corpus_score(predictions, [references]).score}


class Chrf(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return info("Corpus chrF from 0 to 100, with sacrebleu's defaults.", Value("string"))

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        from sacrebleu import CHRF

        return {"chrf": CHRF().corpus_score(predictions, [references]).score}


class Rouge(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return info("The mean ROUGE F-measures of the rows, from 0 to 1, with no stemming.", Value("string"))

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        from rouge_score.rouge_scorer import RougeScorer

        names = ["rouge1", "rouge2", "rougeL"]
        scorer = RougeScorer(names, tokenizer=RougeTokenizer())
        rows = [scorer.score(true, predicted) for predicted, true in zip(predictions, references)]
        return {name: fmean(row[name].fmeasure for row in rows) for name in names}


class RougeTokenizer:
    """Splits Latin text as rouge_score does, and keeps the other scripts, which it drops and so scores 0."""

    TOKEN = re.compile(
        r"[a-z0-9]+"
        r"|[\u3040-\u30ff\u3400-\u9fff]"  # Chinese and Japanese have no spaces: a character is a token.
        r"|[^\W\x00-\u036f\u1e00-\u9fff]+"
    )

    def tokenize(self, text: str) -> list[str]:
        return self.TOKEN.findall(text.lower())


class Seqeval(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return info("Scores of entities and accuracy of words, as conlleval has them.", List(Value("string")))

    def _compute(self, predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
        from seqeval.metrics.sequence_labeling import accuracy_score, precision_recall_fscore_support

        if not any(references):
            return {}
        precision, recall, f1, _ = precision_recall_fscore_support(
            with_prefixes(references), with_prefixes(predictions), average="micro", zero_division=0
        )
        accuracy = accuracy_score(references, predictions)
        return {"f1": f1, "precision": precision, "recall": recall, "accuracy": accuracy}


def with_prefixes(sentences: list[list[str]]) -> list[list[str]]:
    """Makes a plain tag an entity of one word. seqeval would take NN and IN for one type, N."""
    return [[tag if CHUNK_TAG.fullmatch(tag) else f"S-{tag}" for tag in tags] for tags in sentences]
