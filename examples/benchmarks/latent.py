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
from statsmodels.tsa.statespace.kalman_smoother import SMOOTHER_STATE, SMOOTHER_STATE_COV
from statsmodels.tsa.statespace.mlemodel import MLEModel

from sklearn_blr import BLRGaussianMixture, BLRHiddenMarkovModel, BLRKalmanRegressor
from sklearn_blr.likelihoods import Gaussian

N_STEPS, N_STATES = 100_000, 4
SEEDS = range(3)


def drifting(n_steps: int, seed: int = 0) -> tuple[Any, Any, BLRKalmanRegressor]:
    rng = np.random.default_rng(seed)
    X, steps = rng.standard_normal((2, n_steps, N_STATES))
    y = np.sum(X * 0.1 * steps.cumsum(axis=0), axis=1) + rng.standard_normal(n_steps)
    return X, y, BLRKalmanRegressor(Gaussian(scale=1), process_noise=0.01, fit_intercept=False)


class RandomWalks(MLEModel):
    """The same model in statsmodels. Its parameters are the logs of the five variances."""

    def __init__(self, X: Any, y: Any) -> None:
        super().__init__(y, k_states=N_STATES, initialization="diffuse")
        self["design"] = X.T[None].copy()
        self["transition"] = self["selection"] = np.eye(N_STATES)

    def update(self, params: Any, **options: Any) -> None:
        variances = np.exp(super().update(params, **options))
        self["state_cov"], self["obs_cov", 0, 0] = np.diag(variances[:-1]), variances[-1]


def smoother(_: Path | None) -> None:
    rows = []
    for seed in SEEDS:
        X, y, ours = drifting(N_STEPS, seed)
        theirs = RandomWalks(X, y)
        theirs.update(np.log([0.01] * N_STATES + [1]))
        only_ours = SMOOTHER_STATE | SMOOTHER_STATE_COV
        smooth = partial(theirs.ssm.smooth, smoother_output=only_ours)
        times = seconds(partial(ours.fit, X, y), smooth)
        gap = np.abs(ours.coef_path_ - smooth().smoothed_state.T).max()
        rows.append([f"smoothing, seed {seed}", *times, times[0] / times[1], gap])
    table(["100,000 steps, 4 weights", "ours, s", "statsmodels, s", "ratio", "largest gap"], rows)


def learning(_: Path | None) -> None:
    """Both start from the same guess, and statsmodels does not smooth afterwards."""

    def row(seed: int) -> list[Any]:
        X, y, _ = drifting(N_STEPS, seed)
        ours, theirs, found = BLRKalmanRegressor(fit_intercept=False), RandomWalks(X, y), []
        start = np.log(np.mean(np.diff(y) ** 2) / 2 * np.append([0.03 / N_STATES] * N_STATES, 1))
        times = seconds(
            partial(ours.fit, X, y),
            lambda: found.append(theirs.fit(start, disp=False, return_params=True)),
            repeats=1,
        )
        learnt = np.log([*ours.process_noise_, ours.likelihood_.scale**2])
        gain = theirs.loglike(learnt) - theirs.loglike(found[0])
        return [f"seed {seed}", *times, times[0] / times[1], gain]

    header = ["5 variances, 100,000 steps", "ours, s", "statsmodels, s", "ratio"]
    table([*header, "our log-likelihood minus theirs"], map(row, SEEDS))


def chains(n_steps: int, seed: int = 0) -> tuple[Any, BLRHiddenMarkovModel]:
    model = BLRHiddenMarkovModel(N_STATES, covariance_type="diag").fit(np.arange(4.0)[:, None])
    model.startprob_, model.transmat_ = np.full(4, 0.25), 0.8 * np.eye(4) + 0.05
    model.means_, model.covariances_ = 2 * np.arange(4.0)[:, None], np.ones((4, 1))
    return model.sample(n_steps, random_state=seed)[0], model


def forward_backward(_: Path | None) -> None:
    """Each row is the seed with the worst ratio."""

    def measured(method: str, form: str, seed: int) -> list[float]:
        X, ours = chains(N_STEPS, seed)
        theirs = GaussianHMM(N_STATES, implementation=form)
        theirs.startprob_, theirs.transmat_ = ours.startprob_, ours.transmat_
        theirs.means_, theirs.covars_ = ours.means_, ours.covariances_
        calls = [partial(getattr(model, method), X) for model in (ours, theirs)]
        times, gap = seconds(*calls, repeats=9), float(np.abs(calls[0]() - calls[1]()).max())
        return [*times, times[0] / times[1], gap]

    rows = []
    for case in (("predict_proba", "log"), ("predict_proba", "scaling"), ("predict", "log")):
        worst = max((measured(*case, seed) for seed in SEEDS), key=lambda cells: cells[2])
        rows.append(["{}, beside its {!r} form".format(*case), *worst])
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
    parts = (smoother, learning, forward_backward, em, growth)
    run_parts(__doc__, {part.__name__: part for part in parts})
