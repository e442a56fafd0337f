"""`leave_one_out` against refitting."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_blr import BLRClassifier, BLRRegressor, leave_one_out
from sklearn_blr.likelihoods import Gamma, NegativeBinomial, StudentT
from tests.tables import Pinball, estimator_for, make_table, streamed, unit_regressor

FIXED = {"prior_precision": 1, "standardize": False}


def divergence(full, rest):
    ratio = np.linalg.solve(rest.covariance(), full.covariance())
    shift = rest.mean - full.mean
    distance = shift @ np.linalg.solve(rest.covariance(), shift)
    return (np.trace(ratio) - len(shift) - np.linalg.slogdet(ratio)[1] + distance) / 2


def both_ways(model, X, y, weight=None, n_rows=12):
    """The log density and the influence of the first rows: ours, and by refitting."""
    scores, refits = leave_one_out(model.fit(X, y, weight), X, y, weight), []
    assert list(scores) == ["log_density", "influence"]
    for row in range(n_rows):
        rest = (None if part is None else np.delete(part, row, axis=0) for part in (X, y, weight))
        refit = clone(model).fit(*rest)
        log_density = refit.predict_dist(X[[row]]).logpdf(y[[row]])[0]
        refits.append([log_density, divergence(model.posterior_, refit.posterior_)])
    return np.array(list(scores.values()))[:, :n_rows], np.transpose(refits)


@pytest.mark.parametrize("parameters", [{}, {"temperature": 2, "fit_intercept": False}], ids=str)
@pytest.mark.parametrize("weight", [None, np.arange(20) % 4 / 1.5], ids=["plain", "weighted"])
@pytest.mark.parametrize("n_features", [4, 260])
def test_the_gaussian_is_exact(n_features, weight, parameters):
    X, y = make_table("regression", 20, n_features)
    ours, expected = both_ways(unit_regressor(**parameters), X + 1, y, weight, n_rows=4)
    assert_allclose(ours, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("binary", {}),
        ("binary", {"solver": "newton"}),
        ("softmax", {"solver": "von"}),
        ("probit", {}),
        ("poisson", {"exposure_col": 2}),
        ("negative_binomial", {"likelihood": NegativeBinomial(0.3)}),
        ("gamma", {"likelihood": Gamma(4)}),
        ("student_t", {"likelihood": StudentT(4, 0.5)}),
        ("heteroscedastic", {"solver": "von"}),
    ],
    ids=str,
)
def test_other_likelihoods_are_close(task, parameters):
    X, y = make_table(task, 100, 3)
    X[:, 2] = np.exp(X[:, 2] / 3)
    model = estimator_for(task, tol=1e-3, **FIXED).set_params(**parameters)
    ours, expected = both_ways(model, X, y, n_rows=5)
    assert ours[0].mean() == pytest.approx(expected[0].mean(), abs=0.005)
    # Most of what separates a training row from a new one is accounted for.
    optimism = model.predict_dist(X[:5]).logpdf(y[:5]) - expected[0]
    assert np.linalg.norm(ours[0] - expected[0]) < 0.15 * np.linalg.norm(optimism)
    assert_allclose(ours[1], expected[1], rtol=0.2, atol=0.002)


@pytest.mark.filterwarnings("ignore:.*nearly collinear")
def test_a_wide_table_whose_weights_count_as_exact_repeats():
    (X, y), weight = make_table("regression", 40, 260), np.linspace(0, 2, 40)
    learnt = BLRRegressor(standardize=False).fit(X, y, weight)
    fixed = clone(learnt).set_params(
        likelihood=learnt.likelihood_, prior_precision=learnt.prior_precision_
    )
    with pytest.warns(RuntimeWarning, match="not to be trusted"):  # Repeats imply no noise at all.
        leave_one_out(learnt, X, y, weight)
    fixed.set_params(likelihood__scale=1e-3)
    ours = leave_one_out(fixed.fit(X, y, weight), X, y, weight)["log_density"]
    for row in (7, 8, 30):
        refit = fixed.fit(X, y, weight * (np.arange(40) != row))
        assert ours[row] == pytest.approx(refit.predict_dist(X).logpdf(y)[row], abs=1e-4)


def test_a_corrupted_row_stands_out():
    X, y = make_table("regression")
    y[17] += 12
    scores = leave_one_out(BLRRegressor().fit(X, y), X, y)
    assert scores["influence"].argmax() == scores["log_density"].argmin() == 17


def test_a_pipeline_named_classes_and_float32():
    X, y = make_table("softmax")
    expected = leave_one_out(BLRClassifier().fit(X, y), X, y)
    X, y = (5 * X + 2).astype(np.float32), np.array(["a", "b", "c"])[y]
    scores = leave_one_out(make_pipeline(StandardScaler(), BLRClassifier()).fit(X, y), X, y)
    for name, values in scores.items():
        assert values.dtype == np.float32
        assert_allclose(values, expected[name], atol=1e-3)


def test_a_streamed_model():
    X, y = make_table("regression", 300)
    ours, expected = (
        leave_one_out(model, X, y)["log_density"]
        for model in (streamed(BLRRegressor(), X, y, 70), BLRRegressor().fit(X, y))
    )
    assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            BLRRegressor(hidden_layer_sizes=1, solver="ivon", tol=1e3, random_state=0),
            "correlations",
        ),
        (BLRRegressor("quantile"), "no likelihood"),
        (BLRRegressor(Pinball()), "no likelihood"),
        (BLRClassifier("hinge"), "no likelihood"),
        (BLRRegressor(covariance_type="diag"), "covariance_type='full'"),
    ],
    ids=str,
)
def test_models_that_it_cannot_serve(model, message):
    X, y = make_table("binary", 40, 2)
    model.fit(X, y)
    with pytest.raises(ValueError, match=message):
        leave_one_out(model, X, y)


def test_rows_other_than_those_of_the_fit():
    X, y = make_table("regression")
    with pytest.raises(NotFittedError):
        leave_one_out(BLRRegressor(), X, y)
    model = BLRRegressor().fit(X, y)
    for arguments in ((X[:50], y[:50]), (X, y, np.full(len(y), 2))):
        with pytest.raises(ValueError, match="of the fit"):
            leave_one_out(model, *arguments)
