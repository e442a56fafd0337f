"""Neither an output in which levels do nothing, nor the loss of a tail, may shrink the levels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_blr import BLRRegressor, summary
from sklearn_blr.likelihoods import Quantile
from sklearn_blr.terms import Group

LEVEL_STD, SLOPE_STD = 15.0, 5.0


def table(n_levels, n_repeats, slope_std=0.0):
    """The levels shift the mean, and only x changes the noise."""
    rng = np.random.default_rng(0)
    levels = np.tile(np.arange(n_levels), n_repeats)
    x, (effects, slopes) = rng.standard_normal(levels.size), rng.standard_normal((2, n_levels))
    effects *= LEVEL_STD / effects.std()
    y = (5 + slope_std * slopes[levels]) * x + effects[levels]
    y += 20 * np.exp(0.3 * x) * rng.standard_normal(levels.size)
    return pd.DataFrame({"x": x, "g": levels}), y, effects


def coverage(means, stds, effects):
    return np.mean(np.abs(means - effects) < 1.645 * stds)


@pytest.mark.parametrize(("n_levels", "n_repeats", "kind"), [(40, 40, "full"), (400, 8, "schur")])
def test_each_output_has_its_own_sd(n_levels, n_repeats, kind):
    X, y, _ = table(n_levels, n_repeats)
    model = BLRRegressor("heteroscedastic", terms=[Group("g")]).fit(X, y)
    assert model.covariance_type_ == kind
    assert model.prior_precision_["g"] ** -0.5 == pytest.approx(LEVEL_STD, rel=0.1)
    assert model.prior_precision_["g (log_scale)"] ** -0.5 < 0.1
    new = pd.DataFrame({"x": [0.0], "g": [-1]})
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(each.predict_dist(new).epistemic_std(), LEVEL_STD, rtol=0.1)


def test_each_output_has_its_own_correlated_slopes():
    X, y, _ = table(200, 12, SLOPE_STD)
    model = BLRRegressor("heteroscedastic", terms=[Group("g", slopes=["x"])]).fit(X, y)
    found = summary(model, of="hyperparameters")
    medians = dict(zip(found["feature"], found["median"], strict=True))
    assert_allclose([medians["g"], medians["g: x"]], [LEVEL_STD, SLOPE_STD], rtol=0.2)
    assert max(medians["g (log_scale)"], medians["g: x (log_scale)"]) < 0.1


@pytest.mark.parametrize(
    ("likelihood", "n_levels"),
    [
        ("heteroscedastic", 1000),
        ("heteroscedastic", 150),
        (Quantile(0.9), 1000),
        (Quantile(0.1), 150),
    ],
    ids=str,
)
def test_the_intervals_of_one_hot_levels_cover(likelihood, n_levels):
    X, y, effects = table(n_levels, 6)
    levels = sparse.csr_array((np.ones(len(y)), (np.arange(len(y)), X["g"])))
    model = BLRRegressor(likelihood, solver="auto" if n_levels > 500 else "von")
    model.fit(sparse.hstack([X[["x"]], levels], format="csr"), y)
    error = 3 * (0.9 * 0.1 / n_levels) ** 0.5
    assert coverage(model.coef_[1:], model.coef_std_[1:], effects) == pytest.approx(0.9, abs=error)
    assert np.ndim(model.prior_precision_) == 0


@pytest.mark.parametrize("n_levels", [100, 600])
def test_a_group_s_sd_in_a_tail(n_levels):
    X, y, _ = table(n_levels, 6)
    model = BLRRegressor(Quantile(0.9), terms=[Group("g")]).fit(X, y)
    assert model.prior_precision_["g"] ** -0.5 == pytest.approx(LEVEL_STD, rel=0.2)
