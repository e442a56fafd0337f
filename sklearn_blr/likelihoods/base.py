"""The base class of all observation models.

A likelihood consists of two classes. The public `Likelihood`, such as `Poisson`, stores and
validates the user's parameters. It builds an `ObservationModel`, which defines the loss, the
hyperparameters and the predictive distribution.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

from sklearn_blr.backend import Array, like, namespace
from sklearn_blr.backend.special import expit, softmax
from sklearn_blr.data import Rows, Source
from sklearn_blr.data.target import values_of
from sklearn_blr.likelihoods.integration import quadrature_terms
from sklearn_blr.likelihoods.learning import (
    Coordinates,
)
from sklearn_blr.likelihoods.links import inverse_link
from sklearn_blr.likelihoods.probabilities import Probabilities
from sklearn_blr.likelihoods.regression_mixture import Modes
from sklearn_blr.likelihoods.robust import target_quantile
from sklearn_blr.likelihoods.row_fits import RowFit, RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.starts import constant_output, least_relative_noise
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.likelihoods.updates import best_values, differenced_losses
from sklearn_blr.priors.hyperparameters import Hyperparameter, Precision
from sklearn_blr.priors.hyperpriors import PrecisionPrior
from sklearn_blr.priors.marginal import Marginal

# The `slack`, in nats, of a loss that is integrated by Gauss-Hermite quadrature. The number of
# nodes changes with the variance, so the sum can jump slightly from one step to the next.
QUADRATURE_SLACK = 1e-4
# A learnt scale stays within this factor of y's scale. Beyond that, its square would be lost in
# rounding when added to y's variance.
SCALE_RANGE = 1e8
# A given scale must be within this factor of y's. Its fourth power then still fits in float64.
_LARGEST_RATIO = 1e50
# A scale that only multiplies a loss has converged when its log moves by less than this. The
# posterior's standard deviations then change by 1%.
_SCALE_TOLERANCE = 0.02
# Such a scale has no standard error. To test convergence, a change of 1 in its log counts as this
# many standard errors.
ERRORS_PER_LOG = 10.0
# The `noise` of a likelihood whose loss is not multiplied by a precision.
_NO_NOISE = Precision("noise_precision", 1.0)
# So many rows are enough to choose the values that a fit starts from.
_STARTING_ROWS = 3000
# Quantiles that split the integral of the CRPS. Each costs time, and light tails need no more.
N_CRPS_KNOTS = 13


@dataclass(frozen=True, kw_only=True)
class ObservationModel:
    """The distribution of y given a row's outputs f. It sees neither X nor the sample weights.

    Hyperparameters are fields of a subclass, in the user's units. The loss takes y and f in the
    scaled units of the fit, and the predictive distribution takes them in the user's units.

    A subclass with one output and a smooth loss defines `traits` and `pointwise`. A regressor adds
    `draw`, `noise_std`, `cdf`, `logpdf` and `rough_quantiles`, and a classifier `probabilities`.
    """

    # One scaled unit of y, in the user's units.
    target_scale: float = field(default=1.0, repr=False)
    # The smallest standard deviation of the noise that may be learnt. It is in scaled units or,
    # under a log link, a share of y's mean.
    least_noise: float = field(default=0.0, repr=False)
    # The mean of the training rows' sizes, by which the bounds and hyperpriors of a noise scale.
    typical_size: float = field(default=1.0, repr=False)
    # In a prediction, each new row's size, of shape (n, 1). In a fit, y holds the sizes.
    size: Array = field(default=1.0, repr=False, compare=False)
    # The names of the hyperparameters that are not learnt.
    fixed: frozenset[str] = field(default=frozenset(), repr=False)
    # The learnt hyperparameters at the start of the fit, as a point of `Coordinates`.
    first_point: Array = field(default=None, repr=False)
    # The posterior sd of the log of each learnt hyperparameter, by Laplace's approximation.
    log_stds: Mapping[str, float] = field(default_factory=dict, repr=False, compare=False)

    # By how many nats a sum of expected losses may disagree with its derivatives, because of
    # quadrature. A line search accepts a rise of this size.
    slack: ClassVar[float] = 0.0
    # Entry (i, j) is the derivative of the log of output i's curvature with respect to output j. It
    # is empty unless these derivatives are constants.
    curvature_slopes: ClassVar[tuple[tuple[float, ...], ...]] = ()

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    def is_like(self, other: ObservationModel) -> bool:
        """Return whether both are the same likelihood, perhaps with other values."""
        return self.traits.name == other.traits.name

    def configured(self, context: FitContext) -> ObservationModel:
        """Return the model for the fit that `context` describes."""
        return self.in_units_of(context)

    def in_units_of(self, context: FitContext) -> Self:
        """Return the model with the scale of y, and the bound on the noise, that this fit has."""
        if (scale := self.given_values.get("scale")) is not None:
            _refuse_disproportion(scale, context.scaling.target_scale)
        least_noise = context.scaling.least_noise(context.total_weight)
        return replace(
            self,
            target_scale=context.scaling.target_scale,
            least_noise=least_noise,
            typical_size=context.scaling.mean_size,
        )

    # The outputs

    @property
    def n_outputs(self) -> int:
        return 1

    @property
    def is_joint(self) -> bool:
        """Whether a row's variance and curvature are matrices over the outputs, not diagonals."""
        return False

    @property
    def class_basis(self) -> Array | None:
        """The matrix (outputs, K) that turns contrasts into the logits of K classes, or None."""
        return None

    @property
    def ignores_common_shift(self) -> bool:
        """Whether adding one number to all outputs leaves the loss as it is."""
        return False

    def initial_output(self, rows: Source) -> float:
        """Return a constant output that roughly fits y, at which a fit starts."""
        if self.traits.link == "identity":
            return target_quantile(rows, 0.5)
        if self.traits.is_for_classes:
            return 0.0
        return constant_output(rows, self.traits)

    # The loss, which is minus the log-likelihood

    @property
    def width(self) -> float:
        """The distance in the output over which the curvature changes noticeably.

        Quadrature and step sizes are chosen from it. It is 0 if the loss has no such distance, as
        when it is not smooth.
        """
        return 1.0

    @property
    def noise_width(self) -> float:
        """The distance in the first output over which the chance of passing a bound changes."""
        return self.width

    @property
    def n_logits(self) -> int:
        """How many logits one row's expected loss evaluates, or 0 if that cost is negligible."""
        return 0

    @property
    def keeps_observed_curvature(self) -> bool:
        """Whether a dense site keeps the curvature of `expected_terms`, and not that of `terms`."""
        return False

    @property
    def for_first_precision(self) -> ObservationModel:
        """A model whose curvature at constant outputs is a safe start for q's precision."""
        return self

    @property
    def up_to_constant(self) -> ObservationModel:
        """A model whose loss may leave out costly terms that do not depend on the outputs."""
        return self

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        """Return the loss and its first two derivatives in f, element by element.

        If the second derivative can be negative or zero, a positive approximation replaces it.
        """
        raise NotImplementedError

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        """Return each row's terms at the given outputs, of shape (n, outputs)."""
        return one_output(*self.pointwise(y, outputs[:, 0]))

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        """Return the terms averaged over Gaussian outputs with this mean and variance.

        `mean` has the shape (n, outputs), and `variance` that of the curvature. The curvature is
        twice the derivative of the expected loss in the variance. If `variance` is float32, the
        costly work may be done in float32. The terms are always float64.
        """
        return one_output(*quadrature_terms(partial(self.pointwise, y), mean, variance, self.width))

    def log_tails(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        """Return the logs of the mass below y and above y, and of the rate at which it crosses y.

        That rate is minus the cdf's derivative in the first output. `Censored` needs this method.
        """
        raise NotImplementedError

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        """Return the loss of each of n rows for each of C Markov chains, (C, n), on the host.

        `outputs` has shape (outputs, C, n), and may be overwritten. `values` holds the learnt
        hyperparameters, each of shape (C, 1). A subclass may override this and `chain_slopes`.
        """
        return np.stack([terms.loss for terms in self._terms_by_chain(y, outputs, values)])

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        """Return the derivatives of `chain_losses` in the `outputs`, in the shape of those."""
        gradients = [terms.gradient.T for terms in self._terms_by_chain(y, outputs, values)]
        return np.stack(gradients, axis=1)

    def _terms_by_chain(
        self, y: Array, outputs: Array, values: Mapping[str, Array]
    ) -> Iterator[RowTerms]:
        if not values:  # One call then serves all chains.
            repeated = np.concatenate([y] * outputs.shape[1])
            flat = self.terms(repeated, outputs.reshape(len(outputs), -1).T)
            yield from map(RowTerms, *(t.reshape(-1, len(y), *t.shape[1:]) for t in flat[:3]))
            return
        for chain in range(outputs.shape[1]):
            own = {name: float(column[chain, 0]) for name, column in values.items()}
            yield self.with_values(own).terms(y, outputs[:, chain].T)

    def product(self, coupling: Array, direction: Array) -> Array:
        """Multiply each row's curvature matrix by a direction, of shape (n, outputs)."""
        return coupling * direction

    @property
    def score_variance(self) -> float | None:
        """The variance of a row's gradient if it is known, or None if it must be estimated."""
        return None

    def constant(self, count: float) -> float:
        """Return what to add to the loss of `count` rows to get minus the log density of raw y."""
        return count * math.log(self.target_scale) if self.traits.includes_normalizer else 0.0

    def log_misfit(self, mean_loss: float) -> float:
        """Return a measure of misfit that is the log of the residual variance for normal noise.

        Its differences compare two fits in the same way for any likelihood.
        """
        if self.traits.includes_normalizer:
            return 2 * mean_loss
        return math.log(max(mean_loss, 1e-300))

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        """Return the `log_misfit` of a model that ignores X, given its `initial_output`."""
        batch = rows.batch(slice(None))
        outputs = like(np.tile(output * np.eye(1, self.n_outputs), (rows.n_rows, 1)), batch.y)
        total = batch.weight @ self.terms(batch.y, batch.shifted(outputs)).loss
        return self.log_misfit(float(total) / rows.total_weight)

    # The hyperparameters

    def declared(self) -> tuple[Hyperparameter, ...]:
        """Return the hyperparameters, each with the hyperprior that it has if it is learnt."""
        return ()

    @cached_property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """The `declared` hyperparameters, where those that are `fixed` have no hyperprior."""
        return tuple(p.fixed_at(p.value) if p.name in self.fixed else p for p in self.declared())

    @property
    def values(self) -> dict[str, float]:
        return {p.name: p.value for p in self.hyperparameters}

    @property
    def reported_values(self) -> dict[str, float]:
        """The values under the names of the public class's parameters, for `likelihood_`."""
        return self.values

    @property
    def given_values(self) -> dict[str, float]:
        """The `reported_values` that the user fixed."""
        return {name: value for name, value in self.values.items() if name in self.fixed}

    def with_values(self, values: Mapping[str, float]) -> Self:
        """Return the model at these values. Names of other hyperparameters are ignored."""
        known: Any = {name: values[name] for name in self.values if name in values}
        return replace(self, **known) if known else self

    def fixed_at(self, values: Mapping[str, float]) -> Self:
        """Return the model with these hyperparameters fixed at these values."""
        return replace(self.with_values(values), fixed=self.fixed | (values.keys() & self.values))

    @property
    def noise(self) -> Precision:
        """The precision that multiplies the loss. It is 1 unless the likelihood is `conjugate`."""
        return _NO_NOISE

    @property
    def noise_dof(self) -> float | None:
        """The degrees of freedom of a learnt `noise`, or None if it is taken as known."""
        return None

    def with_noise(self, precision: float, dof: float | None) -> Self:
        """Return the model with this fitted `noise` precision and these degrees of freedom."""
        return self

    @property
    def noise_variance(self) -> Array:
        """The posterior mean of a Gaussian noise's variance, in the squared units of y."""
        raise NotImplementedError

    @cached_property
    def learnt(self) -> Coordinates | None:
        """The hyperparameters that `updated` learns, if any. Solvers learn `noise` themselves."""
        parameters = tuple(p for p in self.hyperparameters if p.is_learnt and p is not self.noise)
        return Coordinates(parameters, self.first_point) if parameters else None

    def moved_to(self, point: Array) -> Self:
        """Return the model at this point of `learnt`, or at the nearest one within the bounds."""
        assert self.learnt is not None
        return self.with_values(self.learnt.values_at(np.clip(point, *self.learnt.bounds())))

    def step_to(self, other: ObservationModel) -> Array:
        """Return the difference to the `other` model's values, in unconstrained coordinates."""
        assert self.learnt is not None
        return self.learnt.point_of(other.values) - self.learnt.point

    def moved_towards(self, other: ObservationModel, share: float) -> Self:
        """Return the model at `share` times the step from this one to the `other`."""
        assert self.learnt is not None
        return self.moved_to(self.learnt.point + share * self.step_to(other))

    def initialized(self, rows: Source, output: float, temperature: float) -> Self:
        """Return the model with starting values, which are those that suit a constant `output`."""
        if self.learnt is None:
            return self
        fits = RowFits.of_constant(rows, output, temperature, self.n_outputs)
        return self.initialized_from(fits, output)

    def initialized_from(self, fits: RowFits, output: float) -> Self:
        """Return what `initialized` does, given the rows with that constant as their output."""
        if self.learnt is None:
            return self
        model = self
        y, weight = fits.distribution(lambda fit: values_of(fit.y))
        if self.traits.link != "identity" and not self.traits.is_for_classes:
            model = replace(self, least_noise=least_relative_noise(y, weight))
        model = model.at_start(fits, y, weight, output)
        assert model.learnt is not None
        return replace(model, first_point=model.learnt.point)

    def at_start(self, fits: RowFits, y: Array, weight: Array, output: float) -> Self:
        """Return the model with its starting values. y and `weight` describe y's distribution."""
        # Under a log link, a constant y would send the values to a bound, so they stay as they are.
        can_learn = y.max() > y.min() or self.traits.link == "identity"
        rows = fits.cache
        if self.traits.is_coupled and not (rows.is_weighted or rows.is_partitioned):
            # The stride is odd, because an even one would see only one of two alternating kinds.
            fits = replace(fits, cache=rows.every(rows.n_rows // _STARTING_ROWS | 1))
        return self.updated(fits)[0] if can_learn else self

    def updated(self, fits: RowFits) -> tuple[Self, float]:
        """Return the model whose hyperparameters minimise the expected loss, with q fixed.

        If the rows' own variances are unknown, they maximise Laplace's evidence instead. The
        hyperpriors count too. The second result is how far the values moved, in standard errors.
        """
        assert self.learnt is not None
        point, distance, errors = best_values(self, self.learnt, fits)
        stds = dict(zip(self.learnt.names, errors.tolist(), strict=True))
        return replace(self.moved_to(point), log_stds=stds), distance

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return the rows' summed expected loss, and its gradient and Hessian in the P values.

        The last result (n, outputs, P) is the derivative of each row's own gradient in the values.
        These derivatives are in the coordinates of `learnt`, and by default are finite differences.
        """
        assert self.learnt is not None
        return differenced_losses(self, self.learnt, RowFit(y, weight, mean, variance))

    def marginals(self) -> tuple[Marginal, ...]:
        """Return the posterior of each learnt value, as a normal in its log, cut at its bounds."""
        return tuple(
            Marginal.log_normal(p.name, p.value, self.log_stds[p.name], p.low, p.high)
            for p in self.hyperparameters
            if p.name in self.log_stds
        )

    @property
    def noise_hyperprior(self) -> PrecisionPrior | None:
        """The prior of a learnt `noise`, under which the posterior integrates over it."""
        return None

    def updated_to(self, value: float, fits: RowFits) -> tuple[Self, float]:
        """Return what `updated` does, for a model with one scale, whose formula gave this `value`.

        The starting value is averaged in as one more row, because the formula is unstable on very
        few rows.
        """
        if not 0 < value < math.inf:
            return self, 0.0
        point = np.log([value])
        if self.first_point is not None:
            point += (self.first_point - point) / (1 + fits.total_weight)
        best = self.moved_to(point)
        change = float(np.abs(self.step_to(best)).max())
        return best, ERRORS_PER_LOG * change * (change > _SCALE_TOLERANCE)

    @property
    def for_prior(self) -> ObservationModel | None:
        """Another model, if the prior that it learns bounds how much this one's may shrink."""
        return None

    def separate_modes(self, X: Array, y: Array, weight: Array, most: int) -> Modes | None:
        """Propose up to `most` starts for a linear model, if the likelihood is `multimodal`."""
        return None

    # A regressor's predictive distribution, which averages the likelihood over Gaussian outputs.
    # `moments` is the result of `output_moments`. Each moment, and y, has the shape (n, 1).

    @property
    def n_crps_knots(self) -> int:
        """How many quantiles split the integral of the continuous ranked probability score."""
        return N_CRPS_KNOTS

    @property
    def has_crps(self) -> bool:
        """Whether the tails are light enough for the CRPS to be finite."""
        return True

    def output_moments(self, mean: Array, variance: Array) -> tuple[Array, ...]:
        """Return the first output's mean and standard deviation, then any moments of the others.

        Each has the shape (n, 1). The methods below take them as `moments`.
        """
        xp = namespace(mean)
        first = variance[:, 0, :1] if self.is_joint else variance[:, :1]
        return mean[:, :1], xp.sqrt(xp.maximum(first, 0.0))

    @property
    def uncensored(self) -> ObservationModel:
        """The model of y itself, which is this one unless it sees only bounds."""
        return self

    @property
    def mean_factor(self) -> Array:
        """The expected value of y over the inverse link of the first output."""
        return 1.0

    def expected_y(self, outputs: Array) -> Array:
        """Return E[y | f], ``(n, draws)``, for each draw of the outputs."""
        return self.mean_factor * inverse_link(self.traits.link, outputs[:, 0, :])

    def linked_moments(self, *moments: Array) -> tuple[Array, Array]:
        """Return the mean and the sd of the link of ``E[y | f] / mean_factor``."""
        return moments[0], moments[1]

    def draw_outputs(self, z: Array, *moments: Array) -> Array:
        """Turn standard normal draws ``(n, outputs, draws)`` into outputs, on the host."""
        return moments[0][..., None] + moments[1][..., None] * z

    def draw(self, outputs: Array, rng: np.random.Generator) -> Array:
        """Draw one y, ``(n, draws)``, for each draw of the outputs, on the host."""
        self._refuse_distribution()

    def noise_std(self, *moments: Array) -> Array:
        """Return the square root of E[Var(y | f)], where the expectation is over the outputs f."""
        self._refuse_distribution()

    def cdf(self, y: Array, *moments: Array) -> Array:
        """Return the cdf at finite y. For counts, it must interpolate smoothly between whole y."""
        self._refuse_distribution()

    def logpdf(self, y: Array, *moments: Array) -> Array:
        """Return the log density, or the log probability of a count, at finite y."""
        self._refuse_distribution()

    def rough_quantiles(self, levels: Array, *moments: Array) -> Array:
        """Return approximate quantiles (n, levels), for a NumPy array of levels.

        They only serve to start root searches and to place quadrature nodes.
        """
        self._refuse_distribution()

    @property
    def description(self) -> str:
        """How a message refers to this likelihood."""
        return f"likelihood={self.traits.name!r}"

    def _refuse_distribution(self) -> NoReturn:
        """Raise the error for a loss that defines no distribution of y."""
        raise ValueError(
            f"{self.description} defines only a loss, so it cannot give the distribution of a new "
            "y. For the uncertainty of the prediction itself use predict(..., epistemic=True) or "
            "epistemic_std(); or fit a likelihood such as 'student_t' or 'heteroscedastic'."
        )

    # A classifier's predictive distribution

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        """Return the class probabilities of rows whose outputs are Gaussian."""
        raise NotImplementedError

    def class_probabilities(self, outputs: Array) -> Array:
        """Turn draws of the outputs, ``(n, outputs, draws)``, into those of each class."""
        logits = self.to_logits(outputs)
        if logits.shape[1] == 1:
            return expit(namespace(logits).concat([-logits, logits], axis=1))
        return softmax(logits, axis=1)

    def to_logits(self, outputs: Array) -> Array:
        """Turn draws of the outputs, ``(n, outputs, draws)``, into logits.

        Two classes have one logit, which is that of the second class.
        """
        return outputs


def _refuse_disproportion(scale: float, target_scale: float) -> None:
    """Raise if a given noise `scale` is so far from y's that the fit would overflow."""
    if not 1 / _LARGEST_RATIO < scale / target_scale < _LARGEST_RATIO:
        raise ValueError(
            f"likelihood__scale={scale:g} is out of all proportion to y, whose scale is "
            f"{target_scale:g}. Give it in the units of y, or None to learn it."
        )
