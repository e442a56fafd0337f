"""The rule for a Gaussian mixture. Its target is the rows' statistics, shared by responsibility.

At rate 1 on all rows that is EM or variational Bayes, and on minibatches their stochastic forms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, Device, namespace
from sklearn_blr.data import Batch, Rows, Source
from sklearn_blr.latent.counts import Dirichlet
from sklearn_blr.latent.emissions import work_of
from sklearn_blr.latent.normals import Normals
from sklearn_blr.latent.shapes import NormalReader
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.rule import Natural

_LEAST_LOG_SHARE = -500.0  # Subnormal numbers slow a CPU tenfold.
_DELAY, _DECAY = 10, 0.7  # of a minibatch's rate, (t + delay) ** -decay


@dataclass(frozen=True)
class Mixed:
    """The weights have the components' own counts, and this prior or none."""

    normals: Normals
    weight_prior: float | None

    @property
    def weights(self) -> Dirichlet:
        return Dirichlet(self.normals.counts, self.weight_prior)

    def reader(self, device: Device, *, predictive: bool = False) -> NormalReader:
        """Its densities include the weights. They are expected logs, or a new row's."""
        reader = (self.normals.predictive_reader if predictive else self.normals.reader)(device)
        logs = np.log(self.weights.mean) if predictive else self.weights.expected_logs
        return replace(reader, constants=reader.constants + device.move(logs[:, None]))

    def moved(self, target: Natural, rate: float) -> Mixed:
        return replace(self, normals=step(self.normals, target, rate))

    def with_total(self, weight: float) -> Mixed:
        """As if it had been learnt from so many rows."""
        counts = self.normals.counts
        return replace(self, normals=replace(self.normals, counts=counts * (weight / counts.sum())))


def responsibilities(logs: Array) -> tuple[Array, Array]:
    """From each component's log weight and density: their softmax, and the log of their sum."""
    xp = namespace(logs)
    top = xp.max(logs, axis=0)
    shares = xp.exp(xp.maximum(logs - top, _LEAST_LOG_SHARE))
    total = xp.sum(shares, axis=0)
    return shares / total, top + xp.log(total)


def expect(q: Mixed, rows: Source) -> tuple[Natural, float]:
    """The rows' site, and their summed log evidence."""
    reader = q.reader(rows.device)

    def block(batch: Batch) -> tuple[Array, ...]:
        features = reader.features(batch.X)
        shares, evidence = responsibilities(reader.log_densities(features))
        return evidence @ batch.weight, *reader.sums(features, shares * batch.weight)

    evidence, *sums = rows.sum(block, work_of(reader))
    return q.normals.site(tuple(sums)), float(evidence)


class Course(NamedTuple):
    """`rate` is None if automatic. An update is a step on all rows, or an epoch."""

    rate: float | None
    batch_size: int | None
    max_updates: int
    tolerance: float


class State(NamedTuple):
    q: Mixed
    site: Natural
    bound: float  # the log-likelihood or its lower bound, for each unit of weight
    change: float = math.inf
    n_steps: int = 0


def _evaluated(q: Mixed, rows: Source) -> State:
    site, evidence = expect(q, rows)
    divergence = q.normals.divergence() + q.weights.divergence()
    return State(q, site, (evidence - divergence) / rows.total_weight)


def climb(
    q: Mixed, rows: Source, course: Course, rng: np.random.Generator, report: Report
) -> tuple[State, Progress, list[float]]:
    def update(state: State) -> State:
        q, n_steps, rate = state.q, state.n_steps, course.rate or 1.0
        if course.batch_size is None:
            q = q.moved(state.site, rate)
        else:
            assert isinstance(rows, Rows)
            for batch in rows.batches(course.batch_size, rng):
                site = (rows.n_rows / batch.n_rows) * expect(q, batch)[0]
                q = q.moved(site, course.rate or (n_steps + _DELAY) ** -_DECAY)
                n_steps, rate = n_steps + 1, 1.0
        new = _evaluated(q, rows)
        return new._replace(change=abs(new.bound - state.bound) / rate, n_steps=n_steps)

    def measure(state: State) -> Progress:
        return Progress(-state.bound, state.change, state.change < course.tolerance)

    return run(
        _evaluated(q.with_total(rows.total_weight), rows),
        update,
        measure,
        course.max_updates,
        report,
    )


def absorb(q: Mixed, rows: Source, rate: float | None) -> tuple[Mixed, float]:
    """One step for a stream, and the rows' mean log evidence before it.

    A rate equal to the rows' share would keep the first, poor responsibilities for good, so the
    automatic one is larger. One component has none to revise.
    """
    total = float(q.normals.counts.sum()) + rows.total_weight
    q, share = q.with_total(total), rows.total_weight / total
    site, evidence = expect(q, rows)
    automatic = share if q.normals.counts.size == 1 else share**_DECAY
    return q.moved((1 / share) * site, rate or automatic), evidence / rows.total_weight
