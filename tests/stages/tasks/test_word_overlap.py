"""SQuAD's metrics and ROUGE equal those of torchmetrics."""

import random

import pytest
from torchmetrics.functional.text import rouge_score, squad

from stages.tasks.metrics import create_squad_metric
from stages.tasks.text_metrics import GENERATION_METRICS

WORDS = ("a", "The", "an", "cat", "Cat,", "cat's", "sat", "the-mat", "1.5", "...", "theatre")


def generate_examples():
    """Yield a prediction with its references. Any of them may be empty."""
    rng = random.Random(0)
    for _ in range(200):
        prediction, *references = (" ".join(rng.choices(WORDS, k=rng.randint(0, 6))) for _ in range(rng.randint(2, 4)))
        yield prediction, references


@pytest.mark.parametrize("name", ["f1", "exact_match"])
def test_squad_metric_equals_that_of_torchmetrics(name):
    metric = create_squad_metric(name)
    for prediction, references in generate_examples():
        percentages = squad({"prediction_text": prediction, "id": ""}, {"answers": {"text": references}, "id": ""})
        assert metric([prediction], [{"texts": references}]) == pytest.approx(percentages[name].item() / 100)


@pytest.mark.parametrize("variant", ["rouge1", "rouge2", "rougeL"])
def test_rouge_equals_that_of_torchmetrics(variant):
    metric = GENERATION_METRICS[variant.lower()]
    for prediction, references in generate_examples():
        results = [rouge_score(prediction, reference, rouge_keys=variant) for reference in references]
        expected = max(result[f"{variant}_fmeasure"].item() for result in results)
        assert metric([prediction], [{"references": references}]) == pytest.approx(expected)
