"""Class weights change the loss but add no information, so the posterior is a sandwich."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, summary
from sklearn_blr.likelihoods.class_weights import ScoreVariance
from sklearn_blr.likelihoods.softmax import JointSoftmax, SeparateSoftmax, contrasts
from tests.tables import make_table, mean_and_std, posterior_gap, streamed

SLOPES, RARE = np.array([0.5, -0.5, 0.3]), {0: 0.5, 1: 20.0}


def rare_class(seed, n_rows=3000, intercept=-4.0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 3))
    return X, (rng.random(n_rows) < expit(X @ SLOPES + intercept)).astype(int)


def sandwich_stds(X, y, weight):
    """White's estimate for the weighted maximum-likelihood fit, without the intercept's."""
    design = np.c_[X, np.ones(len(y))]
    p = sm.GLM(y, design, sm.families.Binomial(), freq_weights=weight).fit().predict()
    bread = np.linalg.inv(design.T * (weight * p * (1 - p)) @ design)
    return np.sqrt(np.diag(bread @ (design.T * (weight * (y - p)) ** 2 @ design) @ bread))[:-1]


def test_balanced_intervals_cover_at_their_rate():
    tables = (
        summary(BLRClassifier(class_weight="balanced").fit(*rare_class(s))) for s in range(150)
    )
    covered = [(t["low"][:3] <= SLOPES) & (t["high"][:3] >= SLOPES) for t in tables]
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"prior_precision": 1.0},
        {"prior": "ard"},
        {"solver": "newton"},
        {"covariance_type": "diag"},
    ],
)
@pytest.mark.parametrize("weights", [RARE, {0: 5.0, 1: 1.0}])
def test_the_stds_are_a_sandwich_estimate_s(parameters, weights):
    X, y = rare_class(0, 10_000, -3.0)
    model = BLRClassifier(class_weight=weights, **parameters).fit(X, y)
    expected = sandwich_stds(X, y, np.where(y, weights[1], weights[0]))
    assert_allclose(model.coef_std_[0], expected, rtol=0.12)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize(
    "parameters",
    [
        {"likelihood": "probit"},
        {"likelihood": "hinge"},
        {"hidden_layer_sizes": 3},
        {"solver": "ivon", "max_iter": 100},
    ],
)
@pytest.mark.parametrize("weight", [0.3, 30.0])
def test_equal_class_weights_change_nothing(parameters, weight):
    X, y = make_table("binary")
    plain = BLRClassifier(random_state=0, **parameters).fit(X, y)
    weighted = BLRClassifier(random_state=0, class_weight={0: weight, 1: weight}, **parameters)
    assert posterior_gap(weighted.fit(X, y), plain) < 0.05


@pytest.mark.parametrize("covariance_type", ["full", "block", "diag"])
def test_equal_weights_of_three_classes_change_nothing(covariance_type):
    X, y = make_table("softmax")
    model = BLRClassifier(covariance_type=covariance_type, solver="von")
    expected = mean_and_std(model.fit(X, y), X)
    model.set_params(class_weight=dict.fromkeys(range(3), 9.0))
    assert_allclose(mean_and_std(model.fit(X, y), X), expected, atol=2e-3)


def test_equal_class_weights_change_nothing_on_a_wide_table():
    X, y = make_table("binary", 40, 300)
    model = BLRClassifier(class_weight={0: 9.0, 1: 9.0}, solver="von").fit(X, y)
    assert posterior_gap(model, BLRClassifier(solver="von").fit(X, y)) < 1e-3
    assert np.isfinite(model.partial_fit(X[:2], y[:2]).coef_std_).all()


def test_a_softmax_row_s_score_variance_is_the_sum_over_its_classes():
    rng, weights = np.random.default_rng(0), np.array([0.5, 2.0, 30.0, 1.0])
    basis, outputs, y = contrasts(4), rng.standard_normal((5, 3)), np.arange(5.0) % 4
    p = softmax(outputs @ basis, axis=1)
    gradients = p[:, None, :] - np.eye(4)
    expected = np.einsum("nk,k,nki,nkj->nij", p, weights, gradients, gradients)
    joint = ScoreVariance(JointSoftmax(4, 64), weights).terms(y, outputs)
    assert_allclose(joint.curvature, basis @ expected @ basis.T)
    separate = ScoreVariance(SeparateSoftmax(4, 64), weights).terms(y, outputs @ basis)
    assert_allclose(separate.curvature, np.linalg.diagonal(expected))


@pytest.mark.parametrize("size", [7, 500])
def test_a_stream_has_the_stds_of_fit(size):
    X, y = rare_class(1, 2000, -3.0)
    stream = streamed(BLRClassifier(class_weight=RARE), X, y, size)
    assert_allclose(stream.coef_std_[0], sandwich_stds(X, y, np.where(y, 20, 0.5)), rtol=0.15)


def test_class_weights_do_not_speed_up_forgetting():
    X, y = make_table("binary", 600)
    plain = streamed(BLRClassifier(half_life=100), X, y, 300)
    weighted = streamed(BLRClassifier(half_life=100, class_weight={0: 8, 1: 8}), X, y, 300)
    assert posterior_gap(weighted, plain) < 0.01


def test_a_mixture_has_the_stds_of_its_estimator():
    X, y = rare_class(2)
    single = BLRClassifier(class_weight="balanced", solver="von").fit(X, y)
    assert_allclose(BLRMixtureOptimizer(single).fit(X, y).coef_std_, single.coef_std_)


def test_sample_weights_still_count_copies():
    X, y = make_table("binary")
    counts, model = 1 + np.arange(len(y)) % 3, BLRClassifier(class_weight="balanced")
    repeated = BLRClassifier(class_weight="balanced").fit(X.repeat(counts, 0), y.repeat(counts))
    assert posterior_gap(model.fit(X, y, counts), repeated) < 1e-6
