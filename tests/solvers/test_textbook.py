"""Each solver, step by step, beside its usual statement, given the same minibatches and draws.

The model is a logistic regression on standardised columns, so the library's scaling does nothing.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.preprocessing import scale

from sklearn_blr import BLRClassifier, solvers
from sklearn_blr.data import Rows
from sklearn_blr.families import stochastic
from sklearn_blr.solvers.minibatch import epochs
from tests.tables import make_table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

N, D, BATCH, EPOCHS, PRECISION = 60, 4, 20, 5, 2.0
DECAY = PRECISION / N
FIRST = 0.5 + DECAY  # the first precision, over the rows


@pytest.fixture
def record(monkeypatch):
    """Fit, and return the minibatches, the random numbers and q after every step."""
    seen = SimpleNamespace(batches=[], draws=[], path=[])

    def spy(owner, name, log, convert=lambda value: value):
        original = getattr(owner, name)

        def recorded(*arguments):
            result = convert(original(*arguments))
            log.append(result)
            return result

        monkeypatch.setattr(owner, name, recorded)

    spy(Rows, "batches", seen.batches, list)
    spy(stochastic, "normal_like", seen.draws)
    spy(stochastic, "uniform_like", seen.draws)
    spy(epochs, "step", seen.path)

    def fit(solver, rate):
        X, y = make_table("binary", N, D)
        seen.model = BLRClassifier(
            solver=solver,
            learning_rate=rate,
            prior_precision=PRECISION,
            fit_intercept=False,
            batch_size=BATCH,
            max_iter=EPOCHS,
            random_state=0,
        ).fit(scale(X), y)
        seen.batches = [rows.batch(slice(None)) for epoch in seen.batches for rows in epoch]
        assert len(seen.batches) == len(seen.path) == EPOCHS * N // BATCH
        seen.steps = list(zip(seen.batches, seen.path, strict=True))
        return seen

    return fit


def row_gradients(weights, batch):
    return (expit(batch.X @ weights) - batch.y)[:, None] * batch.X


def gradient(weights, batch):
    return row_gradients(weights, batch).mean(axis=0)


def assert_same(ours, textbook):
    assert_allclose(ours, textbook, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("momentum", [0, 0.8])
@pytest.mark.parametrize("preconditioner", [None, np.arange(1.0, 5), np.eye(D) + 0.3])
def test_sgd(record, momentum, preconditioner):
    solver = solvers.SGD(momentum=momentum, preconditioner=preconditioner, schedule="constant")
    run = record(solver, 0.2)
    matrix = np.ones(D) if preconditioner is None else preconditioner
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    w = previous = np.zeros(D)
    for batch, q in run.steps:
        g = gradient(w, batch) + DECAY * w
        w, previous = w - 0.2 * matrix @ g + momentum * (w - previous), w
        assert_same(q.mean, w)
    assert_same(run.model.coef_[0], w)


@pytest.mark.parametrize(
    ("name", "left"),
    [("cosine", lambda done: np.cos(np.pi * done / 2) ** 2), ("linear", lambda done: 1 - done)],
)
def test_schedules(record, name, left):
    run, w = record(solvers.SGD(schedule=name), 0.5), np.zeros(D)
    for t, (batch, q) in enumerate(run.steps):
        w = w - 0.5 * left(t / len(run.steps)) * (gradient(w, batch) + DECAY * w)
        assert_same(q.mean, w)


def test_rmsprop(record):
    run = record(solvers.RMSprop(curvature_decay=0.9, epsilon=1e-3, schedule="constant"), 0.05)
    w, v = np.zeros(D), 0
    for batch, q in run.steps:
        g = gradient(w, batch) + DECAY * w
        v = 0.9 * v + 0.1 * g**2
        w = w - 0.05 * g / (np.sqrt(v) + 1e-3)
        assert_same(q.mean, w)


def test_adam(record):
    run = record(solvers.Adam(schedule="constant"), 0.05)
    w, m, v = np.zeros(D), 0, 0
    for t, (batch, q) in enumerate(run.steps, start=1):
        g = gradient(w, batch) + DECAY * w
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - 0.05 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        assert_same(q.mean, w)


@pytest.mark.parametrize("n_samples", [1, 3])
def test_vogn(record, n_samples):
    options = {"curvature_decay": 0.9, "max_step": None, "schedule": "constant"}
    run = record(solvers.VOGN(n_samples=n_samples, **options), 0.1)
    mean, s, draws = np.zeros(D), 0.5, iter(run.draws)
    for batch, q in run.steps:
        samples = [mean + next(draws) / np.sqrt(N * (s + DECAY)) for _ in range(n_samples)]
        g = np.concatenate([row_gradients(w, batch) for w in samples])
        s = 0.9 * s + 0.1 * (g**2).mean(axis=0)
        mean = mean - 0.1 * (g.mean(axis=0) + DECAY * mean) / (s + DECAY)
        assert_same([q.mean, q.precision], [mean, s + DECAY])
    assert_same(run.model.coef_std_[0], (N * (s + DECAY)) ** -0.5)


def test_natural_momentum(record):
    """In uncentred natural parameters, with one rate for both, and the positivity term."""
    options = {"curvature_decay": 0.9, "max_step": None, "schedule": "constant"}
    run = record(solvers.VOGN(momentum=0.5, **options), 0.1)
    mean, s = old_mean, old_s = np.zeros(D), np.full(D, FIRST)
    for (batch, q), noise in zip(run.steps, run.draws, strict=True):
        g = row_gradients(mean + noise / np.sqrt(N * s), batch)
        h = (g**2).mean(axis=0) + DECAY
        linear = 0.9 * s * mean + 0.1 * (h * mean - g.mean(axis=0) - DECAY * mean)
        linear += 0.5 * (s * mean - old_s * old_mean)
        plain = 0.9 * s + 0.1 * h + 0.5 * (s - old_s)
        positive = plain + (plain - s) ** 2 / (2 * s)
        old_mean, old_s = mean, s
        mean, s = mean + (linear - plain * mean) / positive, positive
        assert_same([q.mean, q.precision], [mean, s])


def test_vadam(record):
    run = record(solvers.Vadam(curvature_decay=0.99, schedule="constant"), 0.05)
    mean, m, s = np.zeros(D), 0, 0.5
    for t, ((batch, q), noise) in enumerate(zip(run.steps, run.draws, strict=True), start=1):
        g = gradient(mean + noise / np.sqrt(N * s + PRECISION), batch)
        m, s = 0.9 * m + 0.1 * (g + DECAY * mean), 0.99 * s + 0.01 * g**2
        mean = mean - 0.05 * (m / (1 - 0.9**t)) / (np.sqrt(s / (1 - 0.99**t)) + DECAY)
        assert_same([q.mean, q.precision], [mean, s + DECAY])


@pytest.mark.parametrize("max_step", [None, 0.2])
def test_ivon(record, max_step):
    run = record(solvers.IVON(curvature_decay=0.9, max_step=max_step, schedule="constant"), 0.1)
    mean, m, h, limit = np.zeros(D), 0, 0.5, max_step or np.inf
    for t, ((batch, q), noise) in enumerate(zip(run.steps, run.draws, strict=True), start=1):
        std = 1 / np.sqrt(N * (h + DECAY))
        w = mean + std * noise
        g = gradient(w, batch)
        estimate = g * (w - mean) / std**2
        m = 0.9 * m + 0.1 * g
        h = 0.9 * h + 0.1 * estimate + 0.5 * 0.1**2 * (h - estimate) ** 2 / (h + DECAY)
        direction = (m / (1 - 0.9**t) + DECAY * mean) / (h + DECAY)
        mean = mean - 0.1 * np.clip(direction, -limit, limit)
        assert_same([q.mean, q.precision], [mean, h + DECAY])
        assert (q.precision > 0).all()


def test_dropout(record):
    options = {"curvature_decay": 0.9, "max_step": None, "schedule": "constant"}
    run = record(solvers.Dropout(dropout_rate=0.3, **options), 0.1)
    w, s = np.zeros(D), FIRST
    for (batch, q), uniform in zip(run.steps, run.draws, strict=True):
        g = row_gradients(w, batch._replace(X=batch.X * (uniform < 0.7)))
        s = 0.9 * s + 0.1 * ((g**2).mean(axis=0) / 0.7 + DECAY)
        w = w - 0.1 * (g.mean(axis=0) / 0.7 + DECAY * w) / s
        assert_same([q.mean, q.precision], [w, np.broadcast_to(s, D)])
    assert_same(run.model.coef_[0], 0.7 * w)


def test_bayesbinn(record):
    run = record(solvers.BayesBiNN(relaxation=0.8, schedule="constant"), 0.02)
    logit, gain = np.zeros(D), PRECISION**-0.5
    for (batch, q), uniform in zip(run.steps, run.draws, strict=True):
        sign = np.tanh((logit + 0.5 * np.log(uniform / (1 - uniform))) / 0.8)
        factor = N * (1 - sign**2) / (0.8 * (1 - np.tanh(logit) ** 2))
        logit = 0.98 * logit - 0.02 * factor * gain * gradient(gain * sign, batch)
        assert_same(q.logit, logit)
