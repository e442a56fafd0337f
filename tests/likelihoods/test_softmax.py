import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from sklearn_blr.likelihoods.softmax import JointSoftmax, SeparateSoftmax, contrasts

Y = np.array([0.0, 3.0, 1.0])
LOSSES = [JointSoftmax(4, 1024), SeparateSoftmax(4, 1024)]


def moments(loss, seed):
    rng = np.random.default_rng(seed)
    mean = rng.standard_normal((3, loss.n_outputs))
    if loss.n_outputs == 4:
        return mean, rng.uniform(0.2, 3, (3, 4))
    root = rng.standard_normal((3, 3, 3))
    return mean, root @ root.mT + 0.1 * np.eye(3)


def row_sums(array):
    return array.reshape(len(array), -1).sum(axis=1)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_terms_are_derivatives_of_the_expected_loss(loss):
    (mean, variance), (mean_step, variance_step), h = moments(loss, 0), moments(loss, 1), 1e-5
    terms = loss.expected_terms(Y, mean, variance)
    up, down = (
        loss.expected_terms(Y, mean + s * mean_step, variance + s * variance_step).loss
        for s in (h, -h)
    )
    slope = row_sums(terms.gradient * mean_step) + row_sums(terms.curvature * variance_step) / 2
    assert_allclose(slope, (up - down) / (2 * h), rtol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_expected_loss_matches_monte_carlo(loss):
    mean, variance = moments(loss, 0)
    z = np.random.default_rng(0).standard_normal((loss.n_outputs, 500_000))
    if loss.n_outputs == 4:
        logits = mean[..., None] + np.sqrt(variance)[..., None] * z
    else:
        logits = contrasts(4).T @ (mean[..., None] + np.linalg.cholesky(variance) @ z)
    expected = np.mean(logsumexp(logits, axis=1) - logits[np.arange(3), Y.astype(int)], axis=1)
    assert_allclose(loss.expected_terms(Y, mean, variance).loss, expected, atol=0.01)


@pytest.mark.parametrize("loss", LOSSES)
def test_without_variance_the_expectation_is_the_delta_method(loss):
    mean, variance = moments(loss, 0)
    expected, actual = loss.terms(Y, mean), loss.expected_terms(Y, mean, 1e-10 * variance)
    for ours, theirs in zip(actual[:3], expected[:3], strict=True):
        assert_allclose(ours, theirs, atol=1e-6)
