"""Gaussian mixtures, against scikit-learn's."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

from sklearn_blr import BLRGaussianMixture, load, save

ATTRIBUTES = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_")
quiet = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def blobs(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    which = rng.choice(3, n_rows, p=[0.5, 0.3, 0.2])
    noise = (
        rng.standard_normal((n_rows, 2)) @ [[1, 0.5], [0, 1]] * np.array([1, 0.5, 1.5])[which, None]
    )
    return np.array([[0, 0], [4, 0], [-2, 6]])[which] + noise


def assert_same(ours, theirs, tolerance=1e-9):
    for name in ATTRIBUTES:
        assert_allclose(getattr(ours, name), getattr(theirs, name), tolerance, tolerance)


@quiet
@pytest.mark.parametrize("max_iter", [1, 6])
@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_the_iterates_are_those_of_em(covariance_type, max_iter):
    settings = {"covariance_type": covariance_type, "max_iter": max_iter, "tol": 0}
    settings |= {"reg_covar": 1e-3, "random_state": 0}
    X = blobs()
    ours, theirs = (cls(3, **settings).fit(X) for cls in (BLRGaussianMixture, GaussianMixture))
    assert_same(ours, theirs)
    for method in ("predict", "predict_proba", "score_samples", "score", "bic", "aic"):
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-9)
    settings |= {"weights_init": [0.2, 0.3, 0.5], "means_init": X[:3]}
    settings["precisions_init"] = theirs.precisions_ / 9
    assert_same(*(cls(3, **settings).fit(X) for cls in (BLRGaussianMixture, GaussianMixture)))


@quiet
@pytest.mark.parametrize("with_priors", [False, True])
def test_the_iterates_are_those_of_variational_bayes(with_priors):
    X, settings = blobs(), {"n_components": 4, "max_iter": 5, "tol": 0, "random_state": 0}
    settings["reg_covar"] = 0
    if with_priors:
        settings |= {"weight_concentration_prior": 2, "mean_precision_prior": 0.1}
        settings |= {"mean_prior": [1, 2], "degrees_of_freedom_prior": 4}
        settings["covariance_prior"] = np.eye(2)
    ours = BLRGaussianMixture(solver="vb", **settings).fit(X)
    prior = "dirichlet_distribution"
    theirs = BayesianGaussianMixture(weight_concentration_prior_type=prior, **settings).fit(X)
    assert_same(ours, theirs)
    for name in ("weight_concentration_", "mean_precision_", "degrees_of_freedom_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name))
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)


def test_one_component_s_bound_is_its_evidence_and_its_density_student_s():
    priors = {"mean_prior": [1, 2], "degrees_of_freedom_prior": 3, "covariance_prior": np.eye(2)}
    X, model = blobs(8), BLRGaussianMixture(solver="vb", reg_covar=0, **priors)
    first = stats.multivariate_t([1, 2], np.eye(2), df=2).logpdf(X[0])
    rest = [model.fit(X[:n]).score(X[n : n + 1]) for n in range(1, 8)]
    assert 8 * model.fit(X).lower_bound_ == pytest.approx(first + sum(rest))


@pytest.mark.parametrize("learning_rate", ["auto", 0.5])
@pytest.mark.parametrize("solver", ["em", "vb"])
def test_the_objective_never_worsens(solver, learning_rate):
    model = BLRGaussianMixture(5, solver=solver, learning_rate=learning_rate, random_state=0)
    assert np.diff(model.fit(blobs()).loss_curve_).max() < 1e-12


def test_variational_bayes_empties_spare_components():
    model = BLRGaussianMixture(8, solver="vb", tol=1e-6, random_state=0).fit(blobs())
    assert np.sum(model.weights_ > 0.01) == 3


@pytest.mark.parametrize("solver", ["em", "vb"])
def test_minibatches_and_streams_reach_the_full_fit(solver):
    X, settings = blobs(6000), {"n_components": 3, "solver": solver, "random_state": 0}
    whole, stream = BLRGaussianMixture(**settings).fit(X), BLRGaussianMixture(**settings)
    for batch in np.split(X, 100):
        stream.partial_fit(batch)
    for model in (stream, BLRGaussianMixture(batch_size=50, **settings).fit(X)):
        assert model.score(X) == pytest.approx(whole.score(X), abs=0.01)
        assert_allclose(np.sort(model.means_, axis=0), np.sort(whole.means_, axis=0), atol=0.15)


def test_a_stream_of_one_component_is_exact():
    X, model = blobs(50), BLRGaussianMixture(reg_covar=1e-12)
    for row in X:
        model.partial_fit(row[None])
    assert_allclose(model.covariances_[0], np.cov(X.T, bias=True))


NEW_VALUES = {
    "reg_covar": 0.5,
    "weight_concentration_prior": 7.0,
    "mean_precision_prior": 30.0,
    "mean_prior": [5.0, -5.0],
    "degrees_of_freedom_prior": 20.0,
    "covariance_prior": [[9.0, 1.0], [1.0, 4.0]],
}


def test_partial_fit_uses_a_new_reg_covar():
    X = blobs(50)
    model = BLRGaussianMixture().fit(X[:30]).set_params(reg_covar=0.5).partial_fit(X[30:])
    assert_allclose(model.covariances_[0], np.cov(X.T, bias=True) + 0.5 * np.eye(2))


def test_partial_fit_uses_new_priors():
    X = blobs(50)
    model = BLRGaussianMixture(solver="vb").fit(X[:30]).set_params(**NEW_VALUES).partial_fit(X[30:])
    theirs = BayesianGaussianMixture(
        weight_concentration_prior_type="dirichlet_distribution", **NEW_VALUES
    ).fit(X)
    assert_same(model, theirs)
    assert_allclose(model.weight_concentration_, theirs.weight_concentration_)


@pytest.mark.parametrize("name", NEW_VALUES)
def test_partial_fit_refuses_a_return_to_the_default(tmp_path, name):
    X = blobs(50)
    save(BLRGaussianMixture(solver="vb", **{name: NEW_VALUES[name]}).fit(X), tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    model.set_params(**{name: BLRGaussianMixture().get_params()[name]})
    with pytest.raises(ValueError, match=f"^{name} was changed.*Call fit"):
        model.partial_fit(X)
    model.fit(X).partial_fit(X)


@pytest.mark.parametrize("solver", ["em", "vb"])
def test_a_weight_counts_as_copies(solver):
    X, counts = blobs(), np.random.default_rng(0).integers(4, size=600)
    settings = {"solver": solver, "means_init": [[0, 0], [4, 0], [-2, 6]]}
    weighted = BLRGaussianMixture(3, **settings).fit(X, sample_weight=counts)
    assert_same(weighted, BLRGaussianMixture(3, **settings).fit(X.repeat(counts, axis=0)))
    assert weighted.score(X, sample_weight=counts) == pytest.approx(
        weighted.score(X.repeat(counts, 0))
    )


@pytest.mark.parametrize("solver", ["em", "vb"])
def test_dask_gives_the_fit_in_memory(solver):
    X, weight = blobs(), np.arange(600) % 3
    lazy = da.from_array(X, chunks=((250, 0, 1, 349), 2))
    ours, theirs = (
        BLRGaussianMixture(3, solver=solver, random_state=0).fit(rows, sample_weight=weight)
        for rows in (lazy, X)
    )
    assert_same(ours, theirs)
    labels = ours.predict(lazy)
    assert isinstance(labels, da.Array)
    assert_array_equal(labels.compute(), theirs.predict(X))
    assert (ours.score(lazy), ours.bic(lazy)) == pytest.approx((theirs.score(X), theirs.bic(X)))
    with pytest.raises(ValueError, match="NaN in column 0"):
        ours.fit(lazy * np.nan)
    with pytest.raises(ValueError, match="Minibatches cannot run on Dask"):
        ours.set_params(batch_size=10).fit(lazy)


def test_units_and_offsets_do_not_matter():
    X = blobs()
    plain, far = (BLRGaussianMixture(3, random_state=0).fit(x) for x in (X, 1e-6 * X + 10))
    assert_allclose(far.covariances_ * 1e12, plain.covariances_, rtol=1e-6)


@pytest.mark.parametrize("solver", ["em", "vb"])
def test_components_that_collapse_on_duplicates(solver):
    X = np.vstack([blobs(100), np.full((50, 2), 20.0)])
    model = BLRGaussianMixture(4, solver=solver, random_state=0).fit(X)
    assert model.weights_[model.predict(X[-1:])] == pytest.approx(1 / 3, abs=0.01)
    two = BLRGaussianMixture(5, solver=solver, random_state=0).fit(np.repeat(X[-51:-49], 9, axis=0))
    assert np.isfinite(two.score(X))
    assert two.predict(X[-51:-50]) != two.predict(X[-1:])


def test_samples_have_the_fitted_moments():
    model = BLRGaussianMixture(3, random_state=0).fit(blobs())
    X, which = model.sample(60_000)
    assert_allclose(np.bincount(which) / 60_000, model.weights_, atol=0.01)
    assert_allclose([np.cov(X[which == k].T) for k in range(3)], model.covariances_, atol=0.1)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_components": 21}, "n_components=21 needs at least as many rows"),
        ({"learning_rate": 2}, "at most 1"),
        ({"weights_init": [0.5, 0.6]}, "weights_init must hold probabilities"),
        ({"means_init": [[0, 0]]}, r"means_init must be .* \(2, 2\)"),
        ({"precisions_init": np.ones((2, 2, 2))}, "precisions_init must be symmetric and positive"),
        ({"reg_covar": 0}, "collapsed.*Raise reg_covar"),
        ({"solver": "vb", "degrees_of_freedom_prior": 1}, "must be above 1"),
        ({"warm_start": True, "n_components": 3}, "warm_start=True needs"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(parameters, message):
    model = BLRGaussianMixture(2, random_state=0).fit(blobs())
    before = model.means_
    with pytest.raises(ValueError, match=message):
        model.set_params(**parameters).fit(np.repeat([[0.0, 0], [1, 1]], 10, axis=0))
    assert model.means_ is before


def test_a_warm_start_takes_a_new_reg_covar():
    X = np.random.default_rng(0).standard_normal((50, 2))
    ours, theirs = (
        cls(warm_start=True).fit(X).set_params(reg_covar=5.0).fit(X).covariances_
        for cls in (BLRGaussianMixture, GaussianMixture)
    )
    assert_allclose(ours, theirs)


@pytest.mark.parametrize("n_codes", [10, 300])
def test_a_code_for_missing_values_does_not_widen_the_other_component(n_codes):
    X = np.append(np.random.default_rng(0).standard_normal(90), [-999_999] * n_codes)[:, None]
    model = BLRGaussianMixture(2, random_state=0).fit(X)
    assert model.covariances_.max() == pytest.approx(X[:90].var(), rel=1e-4)
