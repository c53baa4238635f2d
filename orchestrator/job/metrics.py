"""Metrics that compare outputs with references."""

__lazy_modules__ = ["sacrebleu.metrics", "sacrebleu.metrics.helpers"]

import logging
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.helpers import extract_all_char_ngrams

from orchestrator.data.template import format_value
from orchestrator.errors import JobError

logger = logging.getLogger(__name__)


class Metric(Protocol):
    def add_row(self, output: str, reference: Any) -> None:
        """`reference` is one value, a list of alternatives, or None if the row has none."""

    def compute_scores(self) -> dict[str, float]: ...


def create_metric(name: str, label_names: Sequence[str] = ()) -> Metric:
    """Create the metric `name`. `label_names` are a classifier's labels, by id."""
    if name == "exact_match":
        return _MatchRate(name, str.strip, label_names)
    if name == "accuracy":
        return _MatchRate(name, lambda text: text.strip().casefold(), label_names)
    if name == "bleu":
        return _CorpusBleu()
    if name == "chrf":
        return _CorpusChrf()
    if "." in name:
        return _UserMetric(name)
    raise JobError(
        f"metric={name} is unknown. Use exact_match, accuracy, bleu, chrf, or a function's path: my_metrics.score."
    )


def _list_reference_texts(reference: Any) -> list[str]:
    references = reference if isinstance(reference, list) else [reference]
    return [format_value(value) for value in references if value is not None]


class _MatchRate:
    """The fraction of rows whose output equals a reference. For a classifier, a reference may be a label's id."""

    def __init__(self, name: str, normalize_text: Callable[[str], str], label_names: Sequence[str]) -> None:
        if len(label_names) == 1:
            raise JobError(
                f"metric={name} compares labels, but the model has a single output, so every row has the label "
                f"{label_names[0]}; remove the metric"
            )
        self._name = name
        self._normalize_text = normalize_text
        self._label_names = [normalize_text(label) for label in label_names]
        self._labels_by_id = _map_ids_to_labels(self._label_names)
        self._unknown_reference: str | None = None  # the first that is not one of a classifier's labels
        self._row_count = 0
        self._match_count = 0

    def add_row(self, output: str, reference: Any) -> None:
        references = [self._normalize_text(text) for text in _list_reference_texts(reference)]
        references = [self._labels_by_id.get(text.lower(), text) for text in references]
        if self._label_names and self._unknown_reference is None:
            self._unknown_reference = next((text for text in references if text not in self._label_names), None)
        # An unparsable row has neither output nor reference. Skipping it would inflate the score.
        if references or not output:
            self._row_count += 1
            if self._normalize_text(output) in references:
                self._match_count += 1

    def compute_scores(self) -> dict[str, float]:
        if self._unknown_reference is not None:
            logger.warning(
                "input.reference has values such as %.80r that are neither a label of the model nor a label's id; "
                "metric=%s counts them as mismatches",
                self._unknown_reference,
                self._name,
            )
        return {self._name: self._match_count / self._row_count} if self._row_count else {}


def _map_ids_to_labels(label_names: Sequence[str]) -> dict[str, str]:
    """Map each spelling of a label id (1, 1.0, true) to the label. Labels that are numbers are compared by name."""
    labels_by_id = {}
    for label_id, label in enumerate(label_names):
        spelling = label if label.isdecimal() else str(label_id)
        labels_by_id[spelling] = label
        labels_by_id[f"{spelling}.0"] = label
    if len(label_names) == 2 and not {"false", "true"} & {label.lower() for label in label_names}:
        labels_by_id |= {"false": label_names[0], "true": label_names[1]}
    return labels_by_id


class _CorpusBleu:
    """Corpus BLEU from summed per-row statistics. `corpus_score` would hold the n-grams of every row in memory."""

    def __init__(self) -> None:
        self._scorer = BLEU()
        self._row_count = 0
        self._match_counts = [0] * self._scorer.max_ngram_order
        self._ngram_counts = [0] * self._scorer.max_ngram_order
        self._output_length = 0
        self._reference_length = 0

    def add_row(self, output: str, reference: Any) -> None:
        references = _list_reference_texts(reference)
        if not references:
            return
        score = self._scorer.corpus_score([output], [[text] for text in references])
        self._row_count += 1
        self._output_length += score.sys_len
        self._reference_length += score.ref_len
        for order in range(self._scorer.max_ngram_order):
            self._match_counts[order] += score.counts[order]
            self._ngram_counts[order] += score.totals[order]

    def compute_scores(self) -> dict[str, float]:
        if not self._row_count:
            return {}
        score = BLEU.compute_bleu(
            self._match_counts,
            self._ngram_counts,
            self._output_length,
            self._reference_length,
            smooth_method=self._scorer.smooth_method,
        )
        return {"bleu": score.score}


class _NgramCounts(NamedTuple):
    """The numbers of character n-grams of one order."""

    output: int = 0
    reference: int = 0
    matching: int = 0


class _CorpusChrf:
    """Corpus chrF from summed per-row statistics, which sacrebleu's chrF score does not expose.

    `corpus_score` would hold the n-grams of every row in memory.
    """

    def __init__(self) -> None:
        self._row_count = 0
        self._totals = [_NgramCounts()] * CHRF.CHAR_ORDER

    def add_row(self, output: str, reference: Any) -> None:
        references = _list_reference_texts(reference)
        if not references:
            return
        best_counts = max((_count_char_ngrams(output, text) for text in references), key=_compute_chrf)
        self._row_count += 1
        self._totals = [
            _NgramCounts(total.output + row.output, total.reference + row.reference, total.matching + row.matching)
            for total, row in zip(self._totals, best_counts, strict=True)
        ]

    def compute_scores(self) -> dict[str, float]:
        return {"chrf": _compute_chrf(self._totals)} if self._row_count else {}


def _count_char_ngrams(output: str, reference: str) -> list[_NgramCounts]:
    output_ngrams_by_order = extract_all_char_ngrams(output, CHRF.CHAR_ORDER)
    reference_ngrams_by_order = extract_all_char_ngrams(reference, CHRF.CHAR_ORDER)
    return [
        _NgramCounts(
            output=output_ngrams.total() if reference_ngrams else 0,
            reference=reference_ngrams.total(),
            matching=(output_ngrams & reference_ngrams).total(),
        )
        for output_ngrams, reference_ngrams in zip(output_ngrams_by_order, reference_ngrams_by_order, strict=True)
    ]


def _compute_chrf(counts_by_order: Sequence[_NgramCounts]) -> float:
    """Return the F-beta score, in percent, of the precision and recall averaged over the orders that occur."""
    effective_counts = [counts for counts in counts_by_order if counts.output and counts.reference]
    if not any(counts.matching for counts in effective_counts):
        return 0.0
    precision = sum(counts.matching / counts.output for counts in effective_counts) / len(effective_counts)
    recall = sum(counts.matching / counts.reference for counts in effective_counts) / len(effective_counts)
    beta_squared = CHRF.BETA**2
    return 100 * (1 + beta_squared) * precision * recall / (beta_squared * precision + recall)


class _UserMetric:
    """A user's function, which is called once with all outputs and references."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._outputs: list[str] = []
        self._references: list[Any] = []
        try:
            self._function = pkgutil.resolve_name(name)
        except Exception as error:
            raise JobError(
                f"metric={name} cannot be imported: {error!r}. Its module must be in the working directory or on "
                "PYTHONPATH."
            ) from error
        if not callable(self._function):
            raise JobError(f"metric={name} is not a function. Name one that takes (outputs, references).")

    def add_row(self, output: str, reference: Any) -> None:
        self._outputs.append(output)
        self._references.append(reference)

    def compute_scores(self) -> dict[str, float]:
        try:
            result = self._function(self._outputs, self._references)
            scores = result if isinstance(result, Mapping) else {self._name: result}
            return {str(name): float(score) for name, score in scores.items()}
        except Exception as error:
            raise JobError(
                f"metric={self._name} did not return a number or a dict of numbers: {error!r}. "
                "The results are kept: fix the function and run the job again."
            ) from error
