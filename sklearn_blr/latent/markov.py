"""The rule for a hidden Markov model. Its target is the counts that forward-backward expects."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from sklearn_blr.backend import Array, read_back
from sklearn_blr.data import BlockHint, Rows
from sklearn_blr.latent.chain import Chain, Posterior, forward_backward
from sklearn_blr.latent.counts import Dirichlet
from sklearn_blr.latent.emissions import Emissions, nearest, taught, work_of
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.rule import Natural


class Sequences(NamedTuple):
    rows: Rows
    is_first: Array  # on the host: whether a row begins one

    def chain(self, q: Markov) -> Chain:
        reader = q.emissions.reader(self.rows.device)

        def block(batch: Any) -> Array:
            return reader.log_densities(reader.features(batch.X)).T

        logs: Any = self.rows.cache_rows(block, work_of(reader))
        return Chain(q.start.expected_logs, q.transition.expected_logs, logs.X.T, self.is_first)


@dataclass(frozen=True)
class Markov:
    start: Dirichlet
    transition: Dirichlet
    emissions: Emissions


class State(NamedTuple):
    q: Markov
    posterior: Posterior  # with only its states on the device
    bound: float  # the log-likelihood, or its lower bound
    change: float = math.inf


def _evaluated(q: Markov, data: Sequences) -> State:
    found = forward_backward(data.chain(q))
    found = Posterior(found.states, *read_back(found[1:]))
    divergence = q.start.divergence() + q.transition.divergence() + q.emissions.divergence()
    return State(q, found, float(found.log_evidence) - divergence)


def clustered(blank: Emissions, data: Sequences, centers: Array, scale: Array) -> Markov:
    """As if each row's state were its nearest centre, and every transition had come once more."""
    rows, count, shares = data.rows, len(centers), nearest(centers, scale, data.rows.device)
    cache = rows.cache_rows(lambda batch: shares(batch.X).T, BlockHint(32 * centers.size))
    states = cast(Rows, cache).X
    transitions = Dirichlet(read_back(states[:-1, :].T @ states[1:, :]) + 1)
    emissions = taught(blank, rows, lambda batch: states[batch.rows, :].T)
    return Markov(Dirichlet(np.ones(count)), transitions, emissions)


def _following(state: State, data: Sequences) -> Markov:
    q, found = state.q, state.posterior
    return Markov(
        step(q.start, Natural((found.starts,)), 1.0),
        step(q.transition, Natural((found.transitions,)), 1.0),
        taught(q.emissions, data.rows, lambda batch: found.states[:, batch.rows]),
    )


def started(q: Markov, data: Sequences, weight_prior: float | None, prior: Any) -> Markov:
    """With these priors, if any. A posterior starts from counts, and not from parameters."""
    if prior is None:
        return q
    counted: Any = _following(_evaluated(q, data), data)
    chain = (replace(part, prior=weight_prior) for part in (counted.start, counted.transition))
    return Markov(next(chain), next(chain), replace(counted.emissions, prior=prior))


def climb(
    q: Markov, data: Sequences, max_updates: int, tolerance: float, report: Report
) -> tuple[State, Progress, list[float]]:
    """Baum and Welch's algorithm, or with priors variational Bayes."""

    def update(state: State) -> State:
        new = _evaluated(_following(state, data), data)
        return new._replace(change=abs(new.bound - state.bound) / data.rows.n_rows)

    def measure(state: State) -> Progress:
        return Progress(-state.bound, state.change, state.change < tolerance)

    return run(_evaluated(q, data), update, measure, max_updates, report)
