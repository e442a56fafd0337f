"""`exposure_col`, against statsmodels' exposure."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_blr import BLRMixtureOptimizer, BLRRegressor, predict_dist, summary
from sklearn_blr.likelihoods import Gamma, NegativeBinomial
from sklearn_blr.metrics import log_density_scorer
from tests.tables import posterior_gap, streamed

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"age": RNG.normal(size=900), "years": RNG.uniform(0.1, 8, 900), "power": RNG.normal(size=900)}
)
Y = RNG.poisson(X.years * np.exp(0.5 + 0.4 * X.age - 0.3 * X.power))
DESIGN = np.c_[X.age, X.power, np.ones(900)]


def poisson(exposure_col="years", **parameters):
    return BLRRegressor("poisson", exposure_col=exposure_col, **parameters)


@pytest.mark.parametrize(
    ("likelihood", "family", "y"),
    [
        ("poisson", sm.families.Poisson(), Y),
        (NegativeBinomial(0.1), sm.families.NegativeBinomial(alpha=0.1), Y),
        (Gamma(1), sm.families.Gamma(sm.families.links.Log()), Y + 0.5),
    ],
    ids=["poisson", "negative_binomial", "gamma"],
)
def test_it_is_statsmodels_exposure(likelihood, family, y):
    model = BLRRegressor(likelihood, exposure_col="years", prior_precision=0).fit(X, y)
    peer = sm.GLM(y, DESIGN, family, exposure=X.years.to_numpy()).fit(scale=1.0)
    assert np.abs((model.posterior_.mean - peer.params) / peer.bse).max() < 0.1
    assert_allclose(model.posterior_.std, peer.bse, rtol=0.1)
    assert_allclose(model.predict(X), peer.fittedvalues, rtol=0.02)


@pytest.mark.parametrize("column", [1, -2, np.int64(1)])
@pytest.mark.parametrize("convert", [pd.DataFrame, np.asarray, sparse.csr_array])
def test_an_index_is_as_good_as_a_name(column, convert):
    assert_allclose(
        poisson(column).fit(convert(X), Y).predict(convert(X)),
        poisson().fit(X, Y).predict(X),
        rtol=1e-5,
    )


@pytest.mark.filterwarnings("ignore:y is overdispersed")  # A real effect is fixed at zero.
def test_it_is_no_feature():
    model = poisson(prior_precision=[1e12, 0]).fit(X, Y)
    assert model.n_features_in_ == 3
    assert_allclose(model.coef_, [0, -0.3], atol=0.05)
    assert summary(model)["feature"].tolist() == ["age", "power", "intercept"]
    unnamed = poisson(1).fit(X.to_numpy(), Y)
    assert summary(unnamed)["feature"].tolist() == ["x0", "x2", "intercept"]


@pytest.mark.parametrize(
    "model",
    [
        poisson(),
        poisson(hidden_layer_sizes=2, random_state=0),
        BLRMixtureOptimizer(poisson(), n_components=2, random_state=0),
    ],
    ids=["linear", "network", "mixture"],
)
def test_predictions_and_draws_grow_with_it(model):
    rows, longer = X[:5], X[:5].assign(years=10 * X.years[:5])
    model.fit(X[:200], Y[:200])
    assert_allclose(model.predict(longer), 10 * model.predict(rows))
    assert model.predict(X).sum() == pytest.approx(Y.sum(), rel=0.1)
    before, after = (model.sample_y(part, 3, 0, epistemic=True) for part in (rows, longer))
    assert_allclose(after, 10 * before)
    counts = model.sample_y(longer, 1000, 0)
    assert np.array_equal(counts, np.round(counts))
    assert_allclose(counts.mean(axis=1), model.predict(longer), rtol=0.05)


def test_it_survives_cross_validation():
    folds, years, expected = KFold(3, shuffle=True, random_state=0), X.years.to_numpy(), []
    for train, test in folds.split(X):
        peer = sm.Poisson(Y[train], DESIGN[train], exposure=years[train]).fit(disp=False)
        rates = years[test] * np.exp(DESIGN[test] @ peer.params)
        expected.append(-mean_poisson_deviance(Y[test], rates))
    scores = cross_val_score(poisson(), X, Y, cv=folds, scoring="neg_mean_poisson_deviance")
    assert_allclose(scores, expected, rtol=2e-3)


@pytest.mark.filterwarnings("ignore:y is overdispersed")  # One candidate has no effects.
def test_it_can_bypass_a_scaler_in_a_searched_pipeline():
    scaler = make_column_transformer((StandardScaler(), ["age", "power"]), remainder="passthrough")
    pipeline = make_pipeline(scaler, poisson("remainder__years")).set_output(transform="pandas")
    grid = {"blrregressor__prior_precision": [1e6, "auto"]}
    search = GridSearchCV(pipeline, grid, scoring=log_density_scorer, cv=2, error_score="raise")
    expected = poisson().fit(X, Y).predict(X)
    assert_allclose(predict_dist(search.fit(X, Y), X).mean(), expected, rtol=1e-4)
    assert not any("years" in name for name in summary(search)["feature"])
    with pytest.raises(ValueError, match="Is it 'remainder__years'"):
        pipeline.set_params(blrregressor__exposure_col="years").fit(X, Y)


def test_a_stream_takes_it():
    assert posterior_gap(streamed(poisson(), X, Y, 100), poisson().fit(X, Y)) < 0.15


def test_a_centred_exposure_is_told_to_bypass_the_scaler():
    with pytest.raises(ValueError, match=r"must be positive.*bypass any scaler"):
        make_pipeline(StandardScaler(), poisson(1)).fit(X, Y)


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf])
def test_it_must_be_positive_and_finite(value):
    bad = X.copy()
    bad.loc[7, "years"] = value
    for call in (lambda X: poisson().fit(X, Y), poisson().fit(X, Y).predict):
        with pytest.raises(ValueError, match=r"exposure.*positive.*row 7"):
            call(bad)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (poisson("days"), X, "'days' is not a column"),
        (poisson(), X.to_numpy(), "no column names"),
        (poisson(3), X, "one of X's 3 columns"),
        (poisson(True), X, "one of X's 3 columns"),
        (poisson(), X[["years"]], "only exposure_col"),
        (poisson(prior_precision=[1, 1, 1]), X, "3 numbers, but X has 2 features"),
        (BLRRegressor(exposure_col="years"), X, "log link"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_that_cannot_serve_is_named(model, data, message):
    with pytest.raises(ValueError, match=message):
        model.fit(data, Y)
