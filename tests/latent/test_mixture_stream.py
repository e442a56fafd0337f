"""A Gaussian mixture's stream finds `fit`'s clusters in any order, from cells of its rows."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from sklearn_blr import BLRGaussianMixture
from sklearn_blr.data.cells import LEAST_ROWS, Cells
from tests.tables import streamed

CENTERS = np.array([[0.0, 0], [5, 0], [0, 6]])
X = np.random.default_rng(0).normal(CENTERS.repeat([1200, 900, 600], axis=0), [1, 0.6])


@pytest.mark.parametrize(
    "parameters", [{}, {"solver": "vb"}, {"covariance_type": "diag"}, {"covariance_type": "tied"}]
)
def test_rows_sorted_by_cluster(parameters):
    model = BLRGaussianMixture(3, random_state=0, **parameters)
    model = pickle.loads(pickle.dumps(streamed(model, X[:1500], X[:1500], 300)))
    streamed(model, X[1500:], X[1500:], 300)
    expected = BLRGaussianMixture(3, random_state=0, **parameters).fit(X)
    assert model.score(X) == pytest.approx(expected.score(X), abs=0.01)
    assert_allclose(np.sort(model.weights_), [2 / 9, 3 / 9, 4 / 9], atol=0.01)


def test_a_constant_column_keeps_its_floor():
    rows = np.c_[X, np.full(len(X), 0.7)]
    model = streamed(BLRGaussianMixture(3, random_state=0), rows, rows, 700)
    expected = BLRGaussianMixture(3, random_state=0).fit(rows)
    assert model.score(rows) == pytest.approx(expected.score(rows), abs=0.01)


def test_a_refit_keeps_the_components_numbers():
    shuffled = np.random.default_rng(0).permutation(X)
    model = BLRGaussianMixture(3, random_state=0).fit(shuffled[:200])
    before = model.predict(CENTERS)
    assert (streamed(model, shuffled, shuffled, 450).predict(CENTERS) == before).all()


@pytest.mark.parametrize(
    ("kind", "container"),
    [("full", np.asarray), ("tied", np.asarray), ("diag", np.asarray), ("diag", sparse.csr_array)],
)
def test_cells_keep_the_rows_moments(kind, container):
    weight, cells = np.linspace(1, 2, len(X)), Cells.empty(kind, 2)
    for rows in np.split(np.arange(len(X)), 3):
        cells = cells.including(container(X[rows]), weight[rows], rows % 2, np.eye(2))
    assert 20 < cells.counts.size <= 48 and cells.counts.min() >= LEAST_ROWS
    assert cells.counts @ cells.labels == pytest.approx(weight[1::2].sum())
    drawn, drawn_weight, _ = cells.sample(100, is_exact=True)
    assert_allclose(np.average(drawn, 0, drawn_weight), np.average(X, 0, weight))
    ours, expected = (
        np.cov(drawn.T, aweights=drawn_weight, ddof=0),
        np.cov(X.T, aweights=weight, ddof=0),
    )
    assert_allclose(*(map(np.diag, (ours, expected)) if kind == "diag" else (ours, expected)))
