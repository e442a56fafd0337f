"""Kalman's smoother, forward-backward and EM, beside statsmodels, hmmlearn and scikit-learn."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import peak_bytes, run_parts, seconds, table
from hmmlearn.hmm import GaussianHMM
from sklearn.mixture import GaussianMixture
from statsmodels.tsa.statespace.kalman_smoother import (
    SMOOTHER_STATE,
    SMOOTHER_STATE_COV,
    KalmanSmoother,
)

from sklearn_blr import BLRGaussianMixture, BLRHiddenMarkovModel, BLRKalmanRegressor
from sklearn_blr.likelihoods import Gaussian

N_STEPS, N_STATES = 100_000, 4


def drifting(n_steps: int) -> tuple[Any, Any, BLRKalmanRegressor]:
    rng = np.random.default_rng(0)
    X, steps = rng.standard_normal((2, n_steps, N_STATES))
    y = np.sum(X * 0.1 * steps.cumsum(axis=0), axis=1) + rng.standard_normal(n_steps)
    return X, y, BLRKalmanRegressor(Gaussian(scale=1), process_noise=0.01, fit_intercept=False)


def smoother(_: Path | None) -> None:
    X, y, ours = drifting(N_STEPS)
    theirs, unit = KalmanSmoother(1, N_STATES), np.eye(N_STATES)
    theirs.bind(y[:, None].copy())
    theirs["design"], theirs["obs_cov"] = X.T[None].copy(), [[1.0]]
    theirs["transition"], theirs["selection"], theirs["state_cov"] = unit, unit, 0.01 * unit
    theirs.initialize_diffuse()
    theirs.smoother_output = SMOOTHER_STATE | SMOOTHER_STATE_COV  # only what ours gives
    times = seconds(partial(ours.fit, X, y), theirs.smooth)
    gap = np.abs(ours.coef_path_ - theirs.smooth().smoothed_state.T).max()
    header = ["100,000 steps, 4 weights", "ours, s", "statsmodels, s", "ratio", "largest gap"]
    table(header, [["smoothing", *times, times[0] / times[1], gap]])
    learner = BLRKalmanRegressor(fit_intercept=False)
    (time,) = seconds(partial(learner.fit, X, y), repeats=1)
    print(f"Learning all five variances takes {time:.1f} s, in {learner.n_iter_} updates.\n")


def chains(n_steps: int) -> tuple[Any, BLRHiddenMarkovModel]:
    model = BLRHiddenMarkovModel(N_STATES, covariance_type="diag").fit(np.arange(4.0)[:, None])
    model.startprob_, model.transmat_ = np.full(4, 0.25), 0.8 * np.eye(4) + 0.05
    model.means_, model.covariances_ = 2 * np.arange(4.0)[:, None], np.ones((4, 1))
    return model.sample(n_steps, random_state=0)[0], model


def forward_backward(_: Path | None) -> None:
    (X, ours), rows = chains(N_STEPS), []
    for method, form in (
        ("predict_proba", "log"),
        ("predict_proba", "scaling"),
        ("predict", "log"),
    ):
        theirs = GaussianHMM(N_STATES, implementation=form)
        theirs.startprob_, theirs.transmat_ = ours.startprob_, ours.transmat_
        theirs.means_, theirs.covars_ = ours.means_, ours.covariances_
        calls = [partial(getattr(model, method), X) for model in (ours, theirs)]
        times, gap = seconds(*calls, repeats=9), float(np.abs(calls[0]() - calls[1]()).max())
        rows.append([f"{method}, beside its {form!r} form", *times, times[0] / times[1], gap])
    table(["100,000 steps, 4 states", "ours, s", "hmmlearn, s", "ratio", "largest gap"], rows)


def em(_: Path | None) -> None:
    """From two fits of different lengths, so that the start cancels."""
    rng, rows = np.random.default_rng(0), []
    means = rng.standard_normal((10, 20))
    X = means[rng.integers(10, size=200_000)] + rng.standard_normal((200_000, 20))
    for kind, precisions in (("full", [np.eye(20)] * 10), ("diag", np.ones((10, 20)))):
        start = {"weights_init": np.full(10, 0.1), "means_init": X[:10], "tol": 0}
        start |= {"precisions_init": np.array(precisions), "covariance_type": kind}
        models = [
            model(10, max_iter=n, **start)
            for model in (BLRGaussianMixture, GaussianMixture)
            for n in (1, 6)
        ]
        with warnings.catch_warnings(action="ignore"):
            times = seconds(*(partial(model.fit, X) for model in models), repeats=3)
        ours, theirs = (times[1] - times[0]) / 5, (times[3] - times[2]) / 5
        rows.append([kind, ours, theirs, ours / theirs])
    table(
        ["an iteration, 200,000 x 20, 10 components", "ours, s", "scikit-learn, s", "ratio"], rows
    )


def growth(_: Path | None) -> None:
    rows = []
    for n_steps in (10_000, 100_000, 1_000_000):
        (X, y, kalman), (symbols, chain) = drifting(n_steps), chains(n_steps)
        calls = partial(kalman.fit, X, y), partial(chain.predict_proba, symbols)
        times = [1e6 * time / n_steps for time in seconds(*calls, repeats=3)]
        sizes = [peak_bytes(call) // n_steps for call in calls]
        rows.append([f"{n_steps:,}", times[0], sizes[0], times[1], sizes[1]])
    table(["steps", "smoother, µs a step", "bytes", "forward-backward, µs a step", "bytes"], rows)


if __name__ == "__main__":
    run_parts(__doc__, {part.__name__: part for part in (smoother, forward_backward, em, growth)})
