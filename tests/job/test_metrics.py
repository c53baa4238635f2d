import random

import pytest
import sacrebleu
from support.log_capture import capture_warnings

from orchestrator.errors import JobError
from orchestrator.job.metrics import create_metric

CORPUS_SCORERS = [("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)]


def compute_scores(name, output_reference_pairs, label_names=()):
    metric = create_metric(name, label_names)
    for output, reference in output_reference_pairs:
        metric.add_row(output, reference)
    return metric.compute_scores()


@pytest.mark.parametrize(("name", "corpus_scorer"), CORPUS_SCORERS)
def test_corpus_score_matches_sacrebleu(name, corpus_scorer):
    outputs = ["The cat sat on the mat.", "", "A dog barks at night, loudly."]
    first_references = ["The cat sat on a mat.", "Nothing came back.", "Dogs bark."]
    second_references = [None, None, "A dog barks at night."]
    pairs = [
        (outputs[0], first_references[0]),
        (outputs[1], first_references[1]),
        (outputs[2], [first_references[2], second_references[2]]),
        ("unscored", None),
    ]
    expected = corpus_scorer(outputs, [first_references, second_references]).score
    assert compute_scores(name, pairs) == {name: pytest.approx(expected, rel=1e-12)}


@pytest.mark.parametrize(("name", "corpus_scorer"), CORPUS_SCORERS)
def test_corpus_score_matches_sacrebleu_on_short_and_empty_texts(name, corpus_scorer):
    rng = random.Random(0)

    def make_texts(count):
        return [" ".join(rng.choices(["a", "b", "ab,", "é"], k=rng.randrange(7))) for _ in range(count)]

    for row_count in [1, 2, 20] * 30:
        outputs = make_texts(row_count)
        references = [make_texts(row_count), make_texts(row_count)]
        pairs = zip(outputs, map(list, zip(*references, strict=True)), strict=True)
        assert compute_scores(name, pairs) == {name: pytest.approx(corpus_scorer(outputs, references).score, rel=1e-12)}


def test_match_rates():
    pairs = [(" 42\n", 42), ("Yes", "yes"), ("b", ["a", "b"]), ("", "error row"), ("", None), ("unscored", None)]
    assert compute_scores("exact_match", pairs) == {"exact_match": 2 / 5}
    assert compute_scores("accuracy", pairs) == {"accuracy": 3 / 5}


@pytest.mark.parametrize("name", ["accuracy", "exact_match"])
@pytest.mark.parametrize(
    ("label_names", "output", "matching_references", "other_references"),
    [
        (["NEGATIVE", "POSITIVE"], "POSITIVE", [1, "1", 1.0, True, "POSITIVE", [0, 1]], [0, False, -1, 2, "NEGATIVE"]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], "LABEL_0", [0, "0", "LABEL_0"], [1, False]),
        (["1", "2", "3"], "2", [2, "2", 2.0], [1, 0]),  # labels that are numbers are compared by name
        (["true", "false"], "true", [True, 0], [False, 1]),
    ],
)
def test_label_id_matches_label_name(name, label_names, output, matching_references, other_references):
    assert compute_scores(name, [(output, reference) for reference in matching_references], label_names) == {name: 1}
    assert compute_scores(name, [(output, reference) for reference in other_references], label_names) == {name: 0}


def test_reference_that_is_not_a_label_gives_warning():
    label_names = ["LABEL_0", "LABEL_1"]
    with capture_warnings() as messages:
        assert compute_scores("accuracy", [("LABEL_1", 1), ("LABEL_1", "label_0")], label_names) == {"accuracy": 0.5}
        assert compute_scores("accuracy", [("LABEL_1", "positive")], label_names) == {"accuracy": 0}
    (message,) = messages
    assert "'positive'" in message


def test_match_rate_is_refused_for_single_output_classifier():
    with pytest.raises(JobError, match="single output"):
        create_metric("accuracy", ["LABEL_0"])


@pytest.mark.parametrize("name", ["accuracy", "bleu", "chrf"])
def test_no_references_give_no_score(name):
    assert compute_scores(name, [("a", None)]) == {}


def test_user_metric_functions(tmp_path, monkeypatch):
    (tmp_path / "user_metrics.py").write_text(
        "def sum_references(outputs, references): return sum(references)\n"
        "def count_characters(outputs, references): return {'characters': len(''.join(outputs))}\n"
        "def divide_by_zero(outputs, references): return 1 / 0\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    pairs = [("ab", 1), ("c", 4)]
    assert compute_scores("user_metrics.sum_references", pairs) == {"user_metrics.sum_references": 5.0}
    assert compute_scores("user_metrics.count_characters", pairs) == {"characters": 3.0}
    with pytest.raises(JobError, match="ZeroDivisionError"):
        compute_scores("user_metrics.divide_by_zero", pairs)


@pytest.mark.parametrize(
    ("name", "message"), [("rouge", "unknown"), ("no_such.score", "cannot be imported"), ("math.pi", "not a function")]
)
def test_invalid_metric_is_refused(name, message):
    with pytest.raises(JobError, match=message):
        create_metric(name)
