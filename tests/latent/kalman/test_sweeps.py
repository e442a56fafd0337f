"""The smoother's sweeps over long segments, against its recursion on single steps."""

import array_api_strict
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_blr.backend import to_host
from sklearn_blr.families import InvalidCandidate
from sklearn_blr.latent.kalman import smoother
from sklearn_blr.latent.kalman.paths import Path
from sklearn_blr.latent.kalman.smoother import Drift
from sklearn_blr.latent.kalman.sweeps import SweptMarginals
from sklearn_blr.rule import Natural

ROTATION = np.array([[0.9, 0.3, 0], [-0.2, 1, 0], [0, 0, 1]])
DRIFTS = {
    "level": Drift(np.eye(1), np.array([0.5])),
    "walks": Drift(np.eye(3), np.array([1e-6, 0, 3])),
    "fixed": Drift(np.eye(3), np.zeros(3)),
    "rotation": Drift(ROTATION, np.array([0.02, 0, 0.1])),
    "known start": Drift(ROTATION, np.array([0.02, 0, 0.1]), (np.ones(3), np.eye(3) + 1)),
}


def path(drift, n_steps, move=np.asarray):
    """Its sites include missing steps, and negative precisions such as outliers give."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_steps, drift.variances.size))
    curvature = rng.choice([0, -0.001, 1, 100], n_steps)
    sites = curvature * rng.standard_normal(n_steps), curvature
    return Path(drift, move(X), Natural(tuple(map(move, sites))))


def results(q):
    values = (*q.smoothed.marginals.moments(), *q.outputs, q.divergence(), q.variance_gradient())
    return [to_host(value) for value in (*values, q.effective_steps())]


@pytest.mark.parametrize("move", [np.asarray, array_api_strict.asarray], ids=["numpy", "strict"])
@pytest.mark.parametrize("n_steps", [600, 601])
@pytest.mark.parametrize("name", DRIFTS)
def test_sweeps_change_no_result(monkeypatch, name, n_steps, move):
    swept = path(DRIFTS[name], n_steps, move)
    assert isinstance(swept.smoothed.marginals, SweptMarginals)
    monkeypatch.setattr(smoother, "_MAX_SWEPT_WEIGHTS", 0)
    for ours, plain in zip(results(swept), results(path(DRIFTS[name], n_steps)), strict=True):
        assert_allclose(ours, plain, rtol=1e-8, atol=1e-9)


def test_sites_that_define_no_distribution_are_noticed():
    curvature = np.where(np.arange(600) == 301, -50.0, 1.0)
    q = Path(DRIFTS["level"], np.ones((600, 1)), Natural((curvature, curvature)))
    assert np.isnan(q.divergence())
    with pytest.raises(InvalidCandidate):
        Path(DRIFTS["fixed"], path(DRIFTS["fixed"], 600).X, -1 * q.sites).divergence()
