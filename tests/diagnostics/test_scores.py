import pytest
import torch
from sklearn import metrics

from torchmc import diagnostics


def test_accuracy_and_brier_score_agree_with_scikit_learn():
    probs, labels = torch.randn(200, 5).double().softmax(-1), torch.randint(5, (200,))
    accuracy = metrics.accuracy_score(labels, probs.argmax(-1))
    assert diagnostics.accuracy(probs.numpy(), labels.int()) == pytest.approx(accuracy)
    assert diagnostics.brier_score(probs, labels) == pytest.approx(
        metrics.brier_score_loss(labels, probs)
    )


def test_calibration_worked_by_hand():
    probs, labels = [[1.0, 0.0], [0.1, 0.9], [0.6, 0.4], [0.3, 0.7], [0.35, 0.65]], [0, 0, 0, 1, 1]
    bins = diagnostics.reliability(probs, labels, bins=4)
    assert bins.confidence.tolist() == pytest.approx([0.65, 0.95])
    assert bins.accuracy.tolist() == [1.0, 0.5]
    assert bins.examples.tolist() == [3, 2]
    assert diagnostics.calibration_error(probs, labels, bins=4) == pytest.approx(0.39)


def test_only_a_forecaster_that_is_right_about_itself_is_calibrated():
    logits = 2 * torch.randn(50_000, 4)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert diagnostics.calibration_error(logits.softmax(-1), labels) < 0.01
    assert diagnostics.calibration_error((2 * logits).softmax(-1), labels) > 0.1


@pytest.mark.parametrize(
    ("probs", "message"), [(torch.randn(3, 2), "softmax"), (torch.empty(0, 2), "no examples")]
)
def test_what_is_no_probability_is_refused(probs, message):
    with pytest.raises(ValueError, match=message):
        diagnostics.accuracy(probs, [0, 1, 0][: len(probs)])
