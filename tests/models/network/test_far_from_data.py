"""A default network is unsure far from its rows, also where IVON fits it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.metrics import log_loss

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor, load, save
from sklearn_blr.inference import kronecker

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")

ANGLES = np.linspace(0, 2 * np.pi, 60, endpoint=False)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def blobs(n_classes, n_rows=300, seed=0):
    """Return separate classes within 10 of the origin."""
    centers = 8 * CIRCLE[np.arange(n_classes) * 60 // n_classes]
    return make_blobs(n_rows, centers=centers, cluster_std=min(4 / n_classes, 1), random_state=seed)


def classifier(**parameters):
    return BLRClassifier(
        **{"hidden_layer_sizes": 20, "max_iter": 40, "random_state": 0} | parameters
    )


def top_probability(model, X):
    return model.predict_proba(X).max(axis=1).mean()


@pytest.mark.parametrize(
    ("n_classes", "sizes", "activation"),
    [
        (3, 20, "tanh"),
        (3, 20, "relu"),
        (2, (60, 60), "tanh"),
        (2, (60, 60), "relu"),
        (26, 100, "tanh"),
    ],
)
def test_a_classifier_is_unsure_far_away_and_no_worse_nearby(n_classes, sizes, activation):
    options = {"hidden_layer_sizes": sizes, "activation": activation}
    rows, (X, y) = blobs(n_classes, 600), blobs(n_classes, 600, seed=1)
    model = classifier(**options).fit(*rows)
    diagonal = classifier(solver="ivon", **options).fit(*rows)
    assert (model.covariance_type_, diagonal.covariance_type_) == ("kronecker", "diag")
    assert_equal(model.posterior_.mean, diagonal.posterior_.mean)
    assert top_probability(model, 100 * CIRCLE) < 0.75
    assert log_loss(y, model.predict_proba(X)) < log_loss(y, diagonal.predict_proba(X)) + 0.015


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_regressor_s_doubt_far_away_exceeds_the_spread_of_y(activation):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (400, 1))
    y = np.sin(2 * X[:, 0]) + 0.1 * rng.standard_normal(400)
    model = BLRRegressor(
        hidden_layer_sizes=(50, 50), activation=activation, max_iter=100, random_state=0
    ).fit(X, y)
    far = np.concatenate([np.linspace(-30, -10, 50), np.linspace(10, 30, 50)])
    assert model.predict(far[:, None], return_std=True, epistemic=True)[1].mean() > y.std()
    assert model.predict(X, return_std=True, epistemic=True)[1].mean() < 0.1


def test_new_rows_keep_their_variance_with_more_features_than_rows():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 300))
    y = X[:, :100].sum(axis=1)
    options = {"hidden_layer_sizes": 10, "max_iter": 30, "random_state": 0}
    ours, diagonal = (
        BLRRegressor(covariance_type=given, **options)
        .fit(X[:200], y[:200])
        .sample_y(X[200:], 500, random_state=0, epistemic=True)
        .var(axis=1)
        for given in ("auto", "diag")
    )
    assert ours.mean() == pytest.approx(diagonal.mean(), rel=0.3)


@pytest.mark.parametrize("max_basis", [1025, 3])
def test_draws_of_y_and_of_the_weights_follow_the_posterior_s_covariance(max_basis, monkeypatch):
    monkeypatch.setattr(kronecker, "_MAX_BASIS", max_basis)
    X, y = blobs(3, 100)
    model = BLRRegressor(hidden_layer_sizes=(4, 3), batch_size=20, max_iter=10, random_state=0)
    posterior = model.fit(X, y).posterior_
    covariance, scales = posterior.covariance(), np.outer(posterior.std, posterior.std)
    assert_allclose(np.diag(covariance), posterior.std**2)
    assert_allclose(np.cov(posterior.sample(20_000, 0).T) / scales, covariance / scales, atol=0.05)

    result, new = model._result, 20 * CIRCLE[::10]
    features, steps = result.scaling.design.features(new), 1e-6 * np.eye(posterior.mean.size)
    up, down = (result.model.forward(posterior.mean + s, features).outputs for s in (steps, -steps))
    jacobian = result.scaling.target_scale * (up - down)[..., 0].T / 2e-6
    expected = np.sqrt(np.diag(jacobian @ covariance @ jacobian.T))
    draws = model.sample_y(new, 5000, random_state=0, epistemic=True)
    assert_allclose(draws.std(axis=1), expected, rtol=0.05)
    assert_allclose(model.predict(new, return_std=True, epistemic=True)[1], expected, rtol=0.3)


@pytest.mark.parametrize("max_basis", [1025, 2])
def test_sparse_rows_give_the_same_posterior(max_basis, monkeypatch):
    monkeypatch.setattr(kronecker, "_MAX_BASIS", max_basis)
    X, y = blobs(3, 100)
    options = {"hidden_layer_sizes": 4, "max_iter": 5, "class_weight": {0: 3.0}}
    ours, expected = (classifier(**options).fit(rows, y) for rows in (sparse.csr_array(X), X))
    assert_allclose(ours.posterior_.std, expected.posterior_.std, rtol=1e-4)
    assert_allclose(ours.predict_proba(sparse.csr_array(X)), ours.predict_proba(X), atol=1e-9)


def test_saving_a_warm_start_and_a_mixture_keep_the_doubt(tmp_path):
    X, y = blobs(3)
    model, far = classifier().fit(X, y), 100 * CIRCLE
    save(model, tmp_path / "model.npz")
    for restored in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert_equal(restored.predict_proba(far), model.predict_proba(far))
    mixture = BLRMixtureOptimizer(classifier(), n_components=2).fit(X, y)
    for each in (model.set_params(warm_start=True).fit(X, y), pickle.loads(pickle.dumps(mixture))):
        assert top_probability(each, far) < 0.75
        assert top_probability(each, X) > 0.95


def test_a_stream_stays_sure_of_rows_that_it_has_discarded():
    X, y = blobs(3, 3300)
    model = classifier(max_iter=15).fit(X[:1200], y[:1200])
    later = np.flatnonzero(y[1200:] != 0)[:1100] + 1200  # These fill the buffer, without class 0.
    for rows in (later[:10], later[10:]):
        model.partial_fit(X[rows], y[rows])
        assert top_probability(model, 100 * CIRCLE) < 0.75
        assert model.predict_proba(X[y == 0])[:, 0].mean() > 0.95
