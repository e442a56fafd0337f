"""The free energy, E_q[loss] / temperature - E_q[log prior] - entropy, and the rule's target."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from sklearn_blr.backend import Array, is_device_array, namespace
from sklearn_blr.backend.linalg import conjugate_gradients
from sklearn_blr.data import Source
from sklearn_blr.families import Gaussian, InvalidCandidate
from sklearn_blr.loop import step
from sklearn_blr.models.base import DataTerm, Model
from sklearn_blr.priors.gaussian import GaussianPrior
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural

# Conjugate gradients stop at this relative residual. They only find a search direction, whose error
# the next step corrects.
SOLVE_TOLERANCE = 0.03
# They also stop after this many products, because each product is a pass over the rows.
_MAX_SOLVE_STEPS = 200


class Scales(NamedTuple):
    """The two precisions that multiply sites: the prior's scale, and the noise's precision."""

    prior: float
    noise: float


@dataclass(frozen=True)
class Evaluation:
    """An approximate posterior q, with its data term and the objective's value there."""

    q: Gaussian
    data_term: DataTerm
    scales: Scales  # the best ones for this q, where they are learnt
    value: float  # of the objective


@dataclass(frozen=True)
class Update:
    """The target of a step of the rule, and the scales that it was computed at."""

    target: Natural
    scales: Scales
    solved: bool = False  # If so, the target's first part is already the shift of the mean.

    def reader(self, q: Gaussian) -> Callable[[Natural], Gaussian] | None:
        """Return the `read` argument of `loop.step`."""
        return q.with_shift if self.solved else None

    def take(self, q: Gaussian, rate: float) -> Gaussian:
        """Return `q` after a step towards the target at this rate."""
        return step(q, self.target, rate, self.reader(q))


@dataclass(frozen=True)
class SearchDirection:
    """The rule's update from an evaluation. The vectors are in q's whitened coordinates."""

    update: Update
    step: Array  # the update at rate 1, to first order
    negative_gradient: Array  # minus the objective's natural gradient


# Adjusts the plain direction for hyperparameters that change along with q.
LookAhead: TypeAlias = Callable[["Objective", Evaluation, SearchDirection], SearchDirection]


@dataclass(frozen=True)
class Objective:
    """The free energy that a full-batch fit minimises.

    With `at_mean` it is the penalised loss at q's mean instead. The `prior` has one term. That
    term's scale and the `noise` are minimised over in closed form at each q, so the objective is a
    function of q alone.
    """

    model: Model
    rows: Source
    prior: GaussianPrior
    noise: Precision
    temperature: float = 1.0
    at_mean: bool = False
    constant: float = 0.0
    look_ahead: LookAhead | None = None
    # The number of outputs if adding one number to all of them leaves the loss unchanged, else 0.
    n_shiftable: int = 0
    solve_tolerance: float = SOLVE_TOLERANCE

    @property
    def prior_scale(self) -> Precision:
        return self.prior.terms[0].scale

    def prior_beside(self, q: Gaussian) -> GaussianPrior:
        """Return the prior on the device of q. `prior` itself is on the host."""
        return self._device_prior if is_device_array(q.mean) else self.prior

    @cached_property
    def _device_prior(self) -> GaussianPrior:
        return self.prior.to(self.rows.device)

    def energies_at_mean(self, q: Gaussian) -> list[float]:
        """Return the prior's `energies` for weights that equal q's mean."""
        return self.prior.energies_under(q, at_mean=True)

    def _prior_loss(self, energies: list[float], scale: float) -> float:
        return self.prior.loss_at(energies, (scale,)) + self.prior_scale.hyperprior_loss(scale)

    def evaluate(self, q: Gaussian) -> Evaluation:
        """Evaluate the objective at `q`, which takes one pass over the rows."""
        return self.evaluation(q, self.model.data_term(q, self.rows))

    def evaluation(self, q: Gaussian, data_term: DataTerm) -> Evaluation:
        """Evaluate the objective at `q`, given its data term. Raise unless the value is finite."""
        energies = self.prior.energies_under(q)
        data_energy = data_term.loss / self.temperature
        if not math.isfinite(data_energy + energies[0] * energies[0]):
            raise InvalidCandidate("The loss is not finite.")
        scales = Scales(self.prior_scale.best(energies[0]), self.noise.best(data_energy))
        value = self.constant + self.noise.loss(scales.noise, data_energy)
        if self.at_mean:
            value += self._prior_loss(self.energies_at_mean(q), scales.prior)
        else:
            value += self._prior_loss(energies, scales.prior) - q.on_host.entropy()
        if not math.isfinite(value):
            raise InvalidCandidate("The objective is not finite.")
        return Evaluation(q, data_term, scales, value)

    def without_common_shift(self, q: Gaussian) -> Gaussian:
        """Return `q` with the average over outputs subtracted from each output's weights.

        The noise of minibatches moves that average. The loss ignores it, so only the prior would
        bring it back, and slowly.
        """
        if not self.n_shiftable:
            return q
        xp = namespace(q.mean)
        shift = xp.mean(xp.reshape(q.mean, (self.n_shiftable, -1)), axis=0)
        return q.with_shift(Natural((-xp.tile(shift, (self.n_shiftable,)), q.precision)))

    def rise(self, old: Evaluation, new: Evaluation, update: Update) -> float:
        """Return how much an update raised the objective."""
        if not self.at_mean:
            return new.value - old.value
        # The loss at the mean has no minimum in the prior's scale, so compare at one scale.
        before, after = (
            each.data_term.loss / self.temperature
            + self._prior_loss(self.energies_at_mean(each.q), update.scales.prior)
            for each in (old, new)
        )
        return after - before

    def rounding(self, evaluation: Evaluation) -> float:
        """Return the largest rise that rounding alone could cause."""
        q = evaluation.q.on_host
        # The entropy's rounding grows with the sum of the variance inflation factors.
        inflation = float(q.variance @ q.precision_diagonal)
        data = evaluation.data_term.rounding * evaluation.scales.noise / self.temperature
        return data + 1e-14 * abs(evaluation.value) + 1e-15 * inflation

    def update(self, q: Gaussian, data_site: Natural, scales: Scales) -> Update:
        """Return the plain rule's update, whose target is the prior's site plus the data's."""
        prior = self.prior_beside(q)
        prior_site = prior.site(q, prior.precisions_at((scales.prior,)))
        return Update(prior_site + float(scales.noise / self.temperature) * data_site, scales)

    def direction(self, evaluation: Evaluation, scales: Scales | None = None) -> SearchDirection:
        """Return the direction from an evaluation, at the given `scales` or else at learnt ones."""
        q, data_term = evaluation.q, evaluation.data_term
        update = self.update(q, data_term.site, scales or evaluation.scales)
        negative_gradient = q.whiten(update.target - q.natural())
        direction = SearchDirection(update, negative_gradient, negative_gradient)
        if scales is None and self.look_ahead is not None:
            direction = self.look_ahead(self, evaluation, direction)
        if data_term.curvature_product is not None:
            direction = self._with_newton_mean(q, data_term.curvature_product, direction)
        return direction

    def noise_curvature(self, evaluation: Evaluation) -> float:
        """Return the curvature of minus the log evidence in the log of the noise's precision."""
        data_term = evaluation.data_term
        at_mean = max(data_term.loss - data_term.variance_loss, 0.0) / self.temperature
        return self.noise.evidence_curvature(evaluation.scales.noise, at_mean)

    def _with_newton_mean(
        self, q: Gaussian, product: Callable[[Array], Array], direction: SearchDirection
    ) -> SearchDirection:
        """Replace the mean's step by Newton's, when q stores only diagonal blocks of the curvature.

        Conjugate gradients solve with the whole curvature. With the blocks alone, correlated
        features would force a rate as low as 2 divided by the number of weights.
        """
        linear, *rest = direction.update.target.parts
        scales, prior = direction.update.scales, self.prior_beside(q)
        prior_precisions = prior.precisions_at((scales.prior,))
        data_scale = scales.noise / self.temperature
        shift = conjugate_gradients(
            lambda vector: data_scale * product(vector) + prior.times(vector, prior_precisions),
            q.covariance.solve,
            linear,
            tolerance=self.solve_tolerance,
            max_steps=_MAX_SOLVE_STEPS,
        )
        whitened = [q.covariance.whiten_shift(shift), direction.step[shift.shape[0] :]]
        update = Update(Natural((shift, *rest)), scales, solved=True)
        return SearchDirection(
            update, namespace(shift).concat(whitened), direction.negative_gradient
        )
