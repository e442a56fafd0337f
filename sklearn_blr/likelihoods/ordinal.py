"""Ordered classes, by the cumulative logit model."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import hermite_rule, logistic_normal
from sklearn_blr.data import BlockHint, Rows, Source
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.logistic import chain_softplus, expected_softplus_terms, softplus_terms
from sklearn_blr.likelihoods.probabilities import Probabilities, SoftmaxOverPoints, class_entropy
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms, one_output
from sklearn_blr.likelihoods.softmax import one_hot
from sklearn_blr.likelihoods.traits import FitContext, Traits
from sklearn_blr.priors.hyperparameters import Hyperparameter
from sklearn_blr.priors.hyperpriors import GammaPrior

_TRAITS = Traits(
    "ordinal", "logit", support="classes", multiclass=True, is_ordered=True, is_coupled=True
)
# The most classes. Each has a cut point, and y is better taken as a quantity if there are more.
MAX_ORDERED_CLASSES = 100
# The distance between two cut points is exponential with a mean of 5 logits. That counts as one
# more row in each class, and keeps the cut points of separable classes finite.
_GAP_PRIOR = GammaPrior(shape=1.0, rate=0.2)
_LEAST_GAP, _MOST_GAP = 1e-9, 500.0
_OPEN = 1e4  # A cut point at this distance stands for none. Its sigmoid is exactly 0 or 1.
_N_WEIGHTED_NODES, _N_EQUAL_NODES = 32, 512  # for means, and for quantiles
_SMALL_PROBABILITY = 1e-4  # A smaller one would lose its digits as a difference of two cdfs.


@dataclass(frozen=True)
class OrdinalModel(ObservationModel):
    """A row's rank is at most k with the probability ``sigmoid(cut[k] - f)``.

    The middle cut point is 0, because the intercept takes its place. The hyperparameters are the
    `gaps` between neighbouring cut points, which keeps those in order.
    """

    gaps: tuple[Any, ...] = field(default=(), kw_only=True)
    ranks: tuple[int, ...] = field(default=(0, 1), kw_only=True)  # of each class, from the lowest

    @property
    def traits(self) -> Traits:
        return _TRAITS

    def configured(self, context: FitContext) -> ObservationModel:
        ranks = context.class_ranks or tuple(range(context.n_classes))
        if self.fixed and len(self.gaps) != len(ranks) - 2:
            raise ValueError(
                f"likelihood__cut_points must hold {len(ranks) - 1} numbers, one less than y has "
                f"classes; got {len(self.gaps) + 1}."
            )
        return replace(
            self, ranks=ranks, gaps=self.gaps if self.fixed else (1.0,) * (len(ranks) - 2)
        )

    def declared(self) -> tuple[Hyperparameter, ...]:
        return tuple(
            Hyperparameter(_name(k), gap, _GAP_PRIOR, low=_LEAST_GAP, high=_MOST_GAP)
            for k, gap in enumerate(self.gaps)
        )

    def with_values(self, values: Mapping[str, float]) -> Self:
        return replace(self, gaps=tuple(values.get(_name(k), v) for k, v in enumerate(self.gaps)))

    @property
    def reported_values(self) -> dict[str, Any]:
        return self.values | {"cut_points": self._cuts[0, 1:-1]}

    @cached_property
    def _cuts(self) -> Array:
        """The cut points with an open one at each end, (1, K + 1), or a row for each chain."""
        gaps = np.hstack(np.broadcast_arrays(np.zeros((1, 1)), *self.gaps))
        cuts = np.cumsum(gaps, axis=1)
        cuts = cuts - cuts[:, [len(self.gaps) // 2]]
        return np.hstack([cuts[:, :1] - _OPEN, cuts, cuts[:, -1:] + _OPEN])

    @cached_property
    def _by_class(self) -> Array:
        """Each class's lower and upper cut point, and its loss's constant, (3, chains or 1, K)."""
        lower, upper = self._cuts[:, :-1], self._cuts[:, 1:]
        return np.stack([lower, upper, -np.log(-np.expm1(lower - upper))])[..., list(self.ranks)]

    def _of_rows(self, y: Array, reference: Array) -> list[Array]:
        xp = namespace(y)
        table = xp.take(like(self._by_class, reference), xp.astype(y, xp.int64), axis=2)
        return [table[k, 0, :] if table.shape[1] == 1 else table[k, ...] for k in range(3)]

    def _terms_by(self, function: Callable[[Array], Any], y: Array, f: Array) -> list[Any]:
        """Return the loss's constant, and `function` of each of its two logits.

        The probability of a class is ``sigmoid(f - lower) * sigmoid(upper - f)`` times a constant.
        """
        lower, upper, constant = self._of_rows(y, f)
        return [constant, function(lower - f), function(f - upper)]

    def pointwise(self, y: Array, f: Array) -> tuple[Array, Array, Array]:
        constant, below, above = self._terms_by(softplus_terms, y, f)
        return constant + below[0] + above[0], above[1] - below[1], below[2] + above[2]

    def _expected_parts(self, y: Array, mean: Array, variance: Array) -> list[Any]:
        variance = as_float(variance[:, 0])
        return self._terms_by(lambda z: expected_softplus_terms(z, variance), y, mean[:, 0])

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        constant, below, above = self._expected_parts(y, mean, variance)
        return one_output(constant + below[0] + above[0], above[1] - below[1], below[2] + above[2])

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        return sum(self.with_values(values)._terms_by(chain_softplus, y, outputs[0]))

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        _, below, above = self.with_values(values)._terms_by(lambda z: np.tanh(z / 2), y, outputs)
        return (above - below) / 2

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        """Return the exact derivatives, because differences would take K^2 evaluations."""
        constant, below, above = self._expected_parts(y, mean, variance)
        xp, size, gaps = namespace(mean), len(self.gaps), np.array(self.gaps)
        # How the lower and the upper cut point of each rank move with the log of each gap.
        moves = gaps * (1.0 * np.tri(size + 1, size, -1) - (np.arange(size) < size // 2))
        moves = np.pad(moves, ((1, 1), (0, 0)))
        ranks = xp.take(like(self.ranks, mean), xp.astype(y, xp.int64))
        members = one_hot(ranks, size + 2)
        lower, upper = like(moves[:-1], mean), like(moves[1:], mean)
        totals = [
            (weight * each) @ members for each in (below[1], above[1], below[2], above[2], 1.0)
        ]
        of_cuts = totals[0] @ lower - totals[1] @ upper
        ratios = gaps / np.expm1(gaps)  # the slope of each class's own constant
        gradient = of_cuts - totals[4][1:-1] * like(ratios, mean)
        bends = of_cuts + totals[4][1:-1] * like(ratios * (gaps + ratios - 1), mean)
        hessian = (lower.T * totals[2]) @ lower + (upper.T * totals[3]) @ upper
        hessian = hessian + bends * like(np.eye(size), mean)
        cross = -below[2][:, None] * (members @ lower) - above[2][:, None] * (members @ upper)
        return weight @ (constant + below[0] + above[0]), gradient, hessian, cross[:, None, :]

    def _cumulative_logits(self, rows: Source) -> Array:
        """Return the cut points of a model without features. Each class gets one more half row."""
        n_classes = len(self.ranks)
        hint = BlockHint(16 * n_classes, n_sums=n_classes)
        (totals,) = rows.sum(lambda batch: (batch.weight @ one_hot(batch.y, n_classes),), hint)
        below = np.cumsum(totals[np.argsort(self.ranks)] + 0.5)
        return np.log(below[:-1] / (below[-1] - below[:-1]))

    def initial_output(self, rows: Source) -> float:
        return -float(self._cumulative_logits(rows)[len(self.gaps) // 2])

    def at_start(self, fits: RowFits, y: Array, weight: Array, output: float) -> Self:
        return self.moved_to(np.log(np.diff(self._cumulative_logits(fits.cache))))

    def baseline_misfit(self, rows: Rows, output: float) -> float:
        return self.log_misfit(class_entropy(rows))

    def to_logits(self, outputs: Array) -> Array:
        """Return each class's log probability, which is as good as its logit."""
        lower, upper, constant = (like(part.T, outputs) for part in self._by_class)
        return -constant - softplus_terms(lower - outputs)[0] - softplus_terms(outputs - upper)[0]

    def probabilities(self, mean: Array, variance: Array) -> Probabilities:
        return OrdinalNormal(self, mean, variance)


def _name(index: int) -> str:
    return f"gap {index + 1}"


@dataclass(frozen=True)
class OrdinalNormal(SoftmaxOverPoints):
    """The probabilities of ordered classes, for a Gaussian output with these moments (n, 1)."""

    model: OrdinalModel
    center: Array
    variance: Array

    def _map(self, summary: Callable[[Array, Array], Array], *, cover_tails: bool = True) -> Array:
        xp = namespace(self.center)
        nodes, weights = hermite_rule(_N_WEIGHTED_NODES, self.center)
        if not cover_tails:
            nodes = like(sf.normal_ppf((np.arange(_N_EQUAL_NODES) + 0.5) / _N_EQUAL_NODES), nodes)
            weights = xp.full_like(nodes, 1 / _N_EQUAL_NODES)
        outputs = self.center + xp.sqrt(xp.maximum(self.variance, 0.0)) * nodes
        return summary(self.model.to_logits(outputs[:, None, :]), weights)

    def mean(self) -> Array:
        """Return differences of the cumulative probabilities, which have a closed form."""
        xp, model = namespace(self.center), self.model
        logits = like(model._cuts[:, 1:-1], self.center) - self.center
        flat = (xp.reshape(each, (-1,)) for each in xp.broadcast_arrays(logits, self.variance))
        below, zero = xp.reshape(logistic_normal(*flat)[1], logits.shape), 0 * self.center
        by_rank = xp.concat([below, zero + 1], axis=1) - xp.concat([zero, below], axis=1)
        means = xp.take(by_rank, xp.astype(like(model.ranks, zero), xp.int64), axis=1)
        if bool(xp.any(is_small := means < _SMALL_PROBABILITY)):
            means = xp.where(is_small, super().mean(), means)
        return means / xp.sum(means, axis=1, keepdims=True)

    def log_mean(self) -> Array:
        xp, means = namespace(self.center), self.mean()
        is_lost = means < math.exp(-700)
        return (
            xp.where(is_lost, super().log_mean(), xp.log(means))
            if bool(xp.any(is_lost))
            else xp.log(means)
        )


class Ordinal(Likelihood):
    """Ordered classes, with one slope for each feature, which is positive towards higher classes.

    A row's class is at most the k-th with the probability ``sigmoid(cut_points[k] - f)``, where f
    is the model's output, including its intercept.

    Parameters
    ----------
    classes : list, default=None
        The labels, from the lowest to the highest. `None` takes the order of an ordered
        categorical y, or else that of its numbers.
    cut_points : increasing numbers, one less than the classes, default=None
        `None` learns them. Only their distances matter, because the intercept shifts them all.
    """

    def __init__(self, classes: Any = None, cut_points: Any = None) -> None:
        self.classes = classes
        self.cut_points = cut_points

    _model = OrdinalModel

    def _observation_model(self) -> ObservationModel:
        if self.cut_points is None:
            return OrdinalModel()
        try:
            gaps = np.diff(np.asarray(self.cut_points, dtype=float))
        except (TypeError, ValueError):
            gaps = np.zeros(1)
        if gaps.ndim != 1 or not np.all((gaps > 0) & np.isfinite(gaps)):
            raise ValueError(
                f"likelihood__cut_points must be None or increasing numbers; "
                f"got {self.cut_points!r}."
            )
        return OrdinalModel(
            gaps=tuple(gaps.tolist()), fixed=frozenset(map(_name, range(gaps.size)))
        )
