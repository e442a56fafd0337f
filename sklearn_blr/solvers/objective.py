"""The free energy, E_q[loss] / temperature - E_q[log prior] - entropy, and the rule's target."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from sklearn_blr import loop
from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.linalg import conjugate_gradients
from sklearn_blr.data import Source
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.models.base import DataTerm, Model
from sklearn_blr.priors.gaussian import WeightPrior
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

_MAX_LOOKAHEAD = 3.0
_LEAST_STIFFNESS = 0.25  # MacKay's estimate vanishes with the mean, but the true one does not.
_MAX_SOLVE_STEPS = 200


class Strengths(NamedTuple):
    """The precisions that multiply the prior's site and the data's."""

    prior: float
    noise: float


@dataclass(frozen=True)
class Evaluation:
    """A candidate, with what one pass over the rows found there."""

    q: Gaussian
    evidence: DataTerm
    strengths: Strengths
    value: float


@dataclass(frozen=True)
class Update:
    """Where a step at rate 1 lands. If `solved`, the target's first part is the mean's shift."""

    target: Natural
    strengths: Strengths
    solved: bool = False

    def take(self, q: Gaussian, rate: float) -> Gaussian:
        return loop.step(q, self.target, rate, q.with_shift if self.solved else None)


@dataclass(frozen=True)
class SearchDirection:
    """The rule's move from a point. The vectors are in q's standard coordinates."""

    move: Update
    step: Array  # the move, to first order
    descent: Array  # minus the natural gradient


@dataclass(frozen=True)
class Objective:
    """What a fit minimises. With `at_mean` that is the loss at q's mean: the delta method."""

    model: Model
    rows: Source
    prior: WeightPrior
    noise: Precision
    temperature: float = 1.0
    at_mean: bool = False
    offset: float = 0.0
    # The number of outputs, if the loss cannot see a shift that is common to all of them.
    n_shiftable: int = 0
    solve_tolerance: float = 0.03  # of the conjugate gradients that move a diagonal q's mean

    def evaluate(self, q: Gaussian) -> Evaluation:
        return self.point(q, self.model.site(q, self.rows))

    def point(self, q: Gaussian, evidence: DataTerm) -> Evaluation:
        squares = self.prior.squares(q) + q.variance
        energy = evidence.loss / self.temperature
        if not math.isfinite(energy):
            raise InvalidCandidate("The loss is not finite.")
        strengths = Strengths(
            self.prior.strength.best(self.prior.energy(squares)), self.noise.best(energy)
        )
        value = self.offset + self.noise.loss(strengths.noise, energy)
        if self.at_mean:
            value += self.prior.loss(self.prior.squares(q), strengths.prior)
        else:
            value += self.prior.loss(squares, strengths.prior) - q.entropy()
        if not math.isfinite(value):
            raise InvalidCandidate("The objective is not finite.")
        return Evaluation(q, evidence, strengths, value)

    def without_drift(self, q: Gaussian) -> Gaussian:
        """Remove such a shift. Minibatch noise builds one, and only the prior pulls it back."""
        if not self.n_shiftable:
            return q
        xp = namespace(q.mean)
        drift = xp.mean(xp.reshape(q.mean, (self.n_shiftable, -1)), axis=0)
        return q.with_shift(Natural((-xp.tile(drift, (self.n_shiftable,)), *q.natural().parts[1:])))

    def rise(self, old: Evaluation, new: Evaluation, move: Update) -> float:
        """How much a move raised the objective."""
        if not self.at_mean:
            return new.value - old.value
        # The loss at the mean has no minimum in the prior's strength, so hold that.
        before, after = (
            point.evidence.loss / self.temperature
            + self.prior.loss(self.prior.squares(point.q), move.strengths.prior)
            for point in (old, new)
        )
        return after - before

    def rounding(self, point: Evaluation) -> float:
        """The largest rise that rounding alone could cause."""
        q = point.q
        inflation = float(namespace(q.mean).sum(q.variance * q.precision_diagonal))
        data = point.evidence.rounding * point.strengths.noise / self.temperature
        return data + 1e-14 * abs(point.value) + 1e-15 * inflation

    def move(self, q: Gaussian, site: Natural, strengths: Strengths) -> Update:
        """The plain rule's move: the prior's site plus the data's."""
        data = (strengths.noise / self.temperature) * site
        return Update(self.prior.site(q, strengths.prior) + data, strengths)

    def aim(self, point: Evaluation, strengths: Strengths | None = None) -> SearchDirection:
        """The move from a full pass, at the given strengths or else at learnt ones."""
        q, evidence = point.q, point.evidence
        move = self.move(q, evidence.site, strengths or point.strengths)
        step = descent = q.whiten(move.target - q.natural())
        if strengths is None:
            move, step = self._look_ahead(point, move, descent)
        if evidence.curvature_product is not None:
            move, step = self._couple_mean(point, move, step)
        return SearchDirection(move, step, descent)

    def _look_ahead(self, point: Evaluation, move: Update, descent: Array) -> tuple[Update, Array]:
        """Aim at the strengths that the step is about to bring, as MacKay's update does.

        Those of the current q give EM, which crawls when the data determine few of the weights.
        The correction vanishes with the natural gradient, so the fixed point is the same.
        """
        q, evidence = point.q, point.evidence
        prior, noise = point.strengths
        learnt = {}
        if self.prior.strength.hyperprior:
            stiffness = self.prior.strength.evidence_curvature(
                prior, self.prior.energy(self.prior.squares(q))
            )
            learnt["prior"] = (
                self.prior.shrinkage_site(q, prior),
                max(stiffness, _LEAST_STIFFNESS),
            )
        if self.noise.hyperprior:
            site = (noise / self.temperature) * evidence.site
            learnt["noise"] = (site, self.noise_stiffness(point))
        target, step, strengths = move.target, descent, point.strengths._asdict()
        for name, (site, stiffness) in learnt.items():
            direction = q.whiten(site)
            pull = float(direction @ descent) / stiffness
            factor = min(1 + abs(pull), _MAX_LOOKAHEAD) ** math.copysign(1, pull)
            target, step = target + (factor - 1) * site, step + (factor - 1) * direction
            strengths[name] *= factor
        return Update(target, Strengths(**strengths)), step

    def noise_stiffness(self, point: Evaluation) -> float:
        at_mean = max(point.evidence.loss - point.evidence.spread_loss, 0.0) / self.temperature
        return self.noise.evidence_curvature(point.strengths.noise, at_mean)

    def _couple_mean(self, point: Evaluation, move: Update, step: Array) -> tuple[Update, Array]:
        """Move the mean by the whole curvature, where q holds only its diagonal blocks.

        With the blocks alone, correlated features would force a rate as low as 2 / weights.
        """
        q, product = point.q, point.evidence.curvature_product
        assert product is not None
        linear, *rest = move.target.parts
        prior = self.prior.precisions(move.strengths.prior)
        data = move.strengths.noise / self.temperature
        shift = conjugate_gradients(
            lambda vector: data * product(vector) + prior * vector,
            q.covariance.solve,
            linear,
            tolerance=self.solve_tolerance,
            max_steps=_MAX_SOLVE_STEPS,
        )
        step = namespace(step).concat([q.covariance.whiten_shift(shift), step[shift.shape[0] :]])
        return Update(Natural((shift, *rest)), move.strengths, solved=True), step
