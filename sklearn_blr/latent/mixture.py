"""Fit a Gaussian mixture with the learning rule.

The E step divides each row among the components, and sums their sufficient statistics into a site.
The rule then moves the components' natural parameters towards that site. At rate 1 on all rows this
is EM, or with priors variational Bayes. On minibatches it is online EM or stochastic VI.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, Device, namespace
from sklearn_blr.data import Batch, Rows, Source
from sklearn_blr.latent.atoms import atom_correction
from sklearn_blr.latent.counts import Dirichlet
from sklearn_blr.latent.covariances import GaussianEvaluator
from sklearn_blr.latent.emissions import block_hint
from sklearn_blr.latent.gaussians import GaussianComponents
from sklearn_blr.latent.spacing import Atoms
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.rule import Natural

# The smallest log responsibility, relative to a row's largest. Smaller values would lead to
# subnormal numbers, on which a CPU is many times slower.
_LEAST_LOG_RESPONSIBILITY = -500.0
# The automatic rate of minibatch t is (t + delay) ** -decay. The delay, in steps, keeps the first
# minibatch from replacing the start.
_RATE_DELAY = 10
# Stochastic approximation converges for a decay in (0.5, 1]. A smaller one forgets the start
# sooner, and a larger one averages more noise away.
_RATE_DECAY = 0.7


@dataclass(frozen=True)
class MixturePosterior:
    """The approximate posterior q of a Gaussian mixture's weights, means and covariances."""

    components: GaussianComponents
    weight_prior: float | None  # the Dirichlet prior's concentration, or None for EM

    @cached_property
    def weights(self) -> Dirichlet:
        """Return the posterior of the weights, which shares the components' counts."""
        return Dirichlet(self.components.counts, self.weight_prior)

    @property
    def gaussians(self) -> GaussianComponents:
        return self.components

    def with_gaussians(self, gaussians: GaussianComponents) -> MixturePosterior:
        return replace(self, components=gaussians)

    def evaluator(self, device: Device) -> GaussianEvaluator:
        """Return the evaluator of each component's expected log weight plus log density."""
        return self.components.evaluator(device, self.weights.expected_logs)

    def predictive_evaluator(self, device: Device) -> GaussianEvaluator:
        """Return the evaluator of each component's term in the log density of a new row."""
        return self.components.predictive_evaluator(device, np.log(self.weights.mean))

    def stepped(self, target: Natural, rate: float) -> MixturePosterior:
        """Return q after one step of the rule. The step also updates the weights' counts."""
        return MixturePosterior(step(self.components, target, rate), self.weight_prior)

    def with_total_weight(self, total: float) -> MixturePosterior:
        """Return q with its counts rescaled to sum to `total`."""
        counts = self.components.counts
        components = replace(self.components, counts=counts * (total / counts.sum()))
        return MixturePosterior(components, self.weight_prior)


def responsibilities(log_joint: Array) -> tuple[Array, Array]:
    """Return the responsibilities (K, n) and each row's log evidence (n,).

    `log_joint` (K, n) is each component's log weight plus its log density of each row.
    """
    xp = namespace(log_joint)
    largest = xp.max(log_joint, axis=0)
    joint = xp.exp(xp.maximum(log_joint - largest, _LEAST_LOG_RESPONSIBILITY))
    total = xp.sum(joint, axis=0)
    return joint / total, largest + xp.log(total)


def e_step(q: MixturePosterior, rows: Source) -> tuple[Natural, float]:
    """Return the rows' site and their total log evidence, from one pass over them."""
    evaluator = q.evaluator(rows.device)

    def block_sums(batch: Batch) -> tuple[Array, ...]:
        features = evaluator.features(batch.X)
        shares, log_evidence = responsibilities(evaluator.log_densities(features))
        return log_evidence @ batch.weight, *evaluator.sums(features, shares * batch.weight)

    log_evidence, *sums = rows.sum(block_sums, block_hint(evaluator))
    return q.components.site(tuple(sums)), float(log_evidence)


def corrected_objective(state: State, rows: Source, atoms: tuple[Atoms, ...]) -> float:
    """Return the objective by which runs are compared, in which `atoms` have probabilities."""
    if not atoms:
        return -state.total_lower_bound
    evaluator = state.q.evaluator(rows.device)

    def shares(batch: Batch) -> Array:
        return responsibilities(evaluator.log_densities(evaluator.features(batch.X)))[0]

    hint = block_hint(evaluator)
    return -state.total_lower_bound - atom_correction(atoms, state.q.components, rows, shares, hint)


class StepOptions(NamedTuple):
    """How `run_em` steps and stops. An update is one step on all rows, or an epoch of batches."""

    rate: float | None  # None is the automatic rate.
    batch_size: int | None  # None is all rows.
    max_updates: int
    tolerance: float


class State(NamedTuple):
    """An iterate of `run_em`, with the result of its E step."""

    q: MixturePosterior
    site: Natural
    lower_bound: float  # the log-likelihood or the evidence lower bound, for each unit of weight
    change: float  # in `lower_bound` over the last update, divided by the rate of a full-batch step
    n_minibatches: int

    @property
    def total_lower_bound(self) -> float:
        return self.lower_bound * float(self.site.parts[0].sum())


def run_em(
    q: MixturePosterior,
    rows: Source,
    options: StepOptions,
    rng: np.random.Generator,
    report: Report,
) -> tuple[State, Progress, list[float]]:
    """Update q until its lower bound stops changing. The result is that of `loop.run`."""

    def evaluate(q: MixturePosterior) -> tuple[Natural, float]:
        site, log_evidence = e_step(q, rows)
        divergence = q.components.divergence() + q.weights.divergence()
        return site, (log_evidence - divergence) / rows.total_weight

    def full_batch_step(state: State) -> State:
        rate = options.rate or 1.0
        q = state.q.stepped(state.site, rate)
        site, lower_bound = evaluate(q)
        return State(q, site, lower_bound, abs(lower_bound - state.lower_bound) / rate, 0)

    def epoch(state: State) -> State:
        assert isinstance(rows, Rows)
        assert options.batch_size is not None
        q, n_minibatches = state.q, state.n_minibatches
        for batch in rows.batches(options.batch_size, rng):
            target = (rows.n_rows / batch.n_rows) * e_step(q, batch)[0]
            q = q.stepped(target, options.rate or (n_minibatches + _RATE_DELAY) ** -_RATE_DECAY)
            n_minibatches += 1
        site, lower_bound = evaluate(q)
        return State(q, site, lower_bound, abs(lower_bound - state.lower_bound), n_minibatches)

    def measure(state: State) -> Progress:
        return Progress(-state.lower_bound, state.change, state.change < options.tolerance)

    q = q.with_total_weight(rows.total_weight)
    start = State(q, *evaluate(q), change=math.inf, n_minibatches=0)
    update = full_batch_step if options.batch_size is None else epoch
    return run(start, update, measure, options.max_updates, report)


def stream_step(
    q: MixturePosterior, rows: Source, rate: float | None
) -> tuple[MixturePosterior, float]:
    """Return q after one step on new rows of a stream, and their mean log evidence before it.

    Without a `rate`, their statistics are added exactly. A later refit revises their
    responsibilities.
    """
    total = float(q.components.counts.sum()) + rows.total_weight
    share = rows.total_weight / total
    q = q.with_total_weight(total)
    site, log_evidence = e_step(q, rows)
    return q.stepped((1 / share) * site, rate or share), log_evidence / rows.total_weight
