"""Fit a hidden Markov model with the learning rule.

The forward-backward algorithm gives the expected counts of first states, transitions and emissions.
A step of the rule at rate 1 makes those counts the new natural parameters. This is the Baum-Welch
algorithm, or with priors variational Bayes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from sklearn_blr.backend import Array, read_back
from sklearn_blr.data import Batch, Rows
from sklearn_blr.latent.atoms import atom_correction
from sklearn_blr.latent.chain import Chain, StatePosterior, follow_choices, forward_backward
from sklearn_blr.latent.counts import Dirichlet
from sklearn_blr.latent.emissions import Emissions, block_hint, data_site
from sklearn_blr.latent.gaussians import GaussianComponents
from sklearn_blr.latent.spacing import Atoms
from sklearn_blr.loop import Progress, Report, run, step
from sklearn_blr.rule import Natural


class Sequences(NamedTuple):
    """The rows of one or more sequences, which follow one another."""

    rows: Rows
    is_first: Array  # (rows,), on the host. It is True for the first row of each sequence.


@dataclass(frozen=True)
class MarkovPosterior:
    """The approximate posterior q of the parameters of a hidden Markov model with K states."""

    start: Dirichlet  # (K,)
    transition: Dirichlet  # (K, K), from the row's state to the column's
    emissions: Emissions

    @property
    def gaussians(self) -> GaussianComponents | None:
        return self.emissions if isinstance(self.emissions, GaussianComponents) else None

    def with_gaussians(self, gaussians: GaussianComponents) -> MarkovPosterior:
        return replace(self, emissions=gaussians)

    def chain(self, data: Sequences) -> Chain:
        """Return the expected log probabilities that define the chain of states of these rows."""
        evaluator = self.emissions.evaluator(data.rows.device)

        def log_densities(batch: Batch) -> Array:
            return evaluator.log_densities(evaluator.features(batch.X)).T

        cache: Any = data.rows.cache_rows(log_densities, block_hint(evaluator))
        log_emissions = cache.X.T
        return Chain(
            self.start.expected_logs, self.transition.expected_logs, log_emissions, data.is_first
        )

    def sample_states(self, n_steps: int, rng: np.random.Generator) -> Array:
        """Draw one sequence of states, with shape (n_steps,)."""
        uniform = rng.random(n_steps)
        # For each state that the previous step might have, invert the CDF of the next state.
        next_states = [
            probabilities.cumsum()[:-1].searchsorted(uniform, "right")
            for probabilities in self.transition.mean
        ]
        choices = np.stack(next_states, axis=1)
        choices[0] = rng.choice(self.start.mean.size, p=self.start.mean)
        return follow_choices(choices)


class State(NamedTuple):
    """An iterate of `run_em`, with the result of its E step."""

    q: MarkovPosterior
    states: StatePosterior  # Only its `probabilities` stay on the device.
    lower_bound: float  # the total log-likelihood, or the evidence lower bound
    change: float = math.inf  # in `lower_bound` over the last step, for each row

    @property
    def total_lower_bound(self) -> float:
        return self.lower_bound


def _e_step(q: MarkovPosterior, data: Sequences) -> State:
    probabilities, *totals = forward_backward(q.chain(data))
    states = StatePosterior(probabilities, *read_back(tuple(totals)))
    divergence = q.start.divergence() + q.transition.divergence() + q.emissions.divergence()
    return State(q, states, float(states.log_evidence) - divergence)


def _m_step(state: State, data: Sequences) -> MarkovPosterior:
    """Return q after a step of the rule at rate 1, towards the expected counts of the E step."""
    q, states = state.q, state.states
    site = data_site(q.emissions, data.rows, lambda batch: states.probabilities[:, batch.rows])
    return MarkovPosterior(
        step(q.start, Natural((states.start_counts,)), 1.0),
        step(q.transition, Natural((states.transition_counts,)), 1.0),
        step(q.emissions, site, 1.0),
    )


def with_priors(
    q: MarkovPosterior, data: Sequences, concentration: float, emission_prior: Any
) -> MarkovPosterior:
    """Return the start of variational Bayes, from a q that holds only point estimates.

    A posterior needs the counts of rows, so one step of EM comes first. `concentration` is that of
    the Dirichlet priors on the first state and on the transitions.
    """
    counted: Any = _m_step(_e_step(q, data), data)
    return MarkovPosterior(
        replace(counted.start, prior=concentration),
        replace(counted.transition, prior=concentration),
        replace(counted.emissions, prior=emission_prior),
    )


def corrected_objective(state: State, data: Sequences, atoms: tuple[Atoms, ...]) -> float:
    """Return the objective by which runs are compared, in which `atoms` have probabilities."""
    if not atoms or (gaussians := state.q.gaussians) is None:
        return -state.lower_bound
    shares, hint = state.states.probabilities, block_hint(gaussians.evaluator(data.rows.device))
    correction = atom_correction(atoms, gaussians, data.rows, lambda b: shares[:, b.rows], hint)
    return -state.lower_bound - correction


def run_em(
    q: MarkovPosterior, data: Sequences, max_updates: int, tolerance: float, report: Report
) -> tuple[State, Progress, list[float]]:
    """Update q until its lower bound stops changing. The result is that of `loop.run`."""

    def update(state: State) -> State:
        new = _e_step(_m_step(state, data), data)
        return new._replace(change=abs(new.lower_bound - state.lower_bound) / data.rows.n_rows)

    def measure(state: State) -> Progress:
        return Progress(-state.lower_bound, state.change, state.change < tolerance)

    return run(_e_step(q, data), update, measure, max_updates, report)
