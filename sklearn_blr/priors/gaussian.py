"""The Gaussian prior over the weights, for linear models and networks alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, Device, device_of, like, namespace, to_host
from sklearn_blr.families import Gaussian, MeanOnlyGaussian
from sklearn_blr.priors.hyperparameters import Precision
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class PriorTerm:
    """Weights whose prior precisions share one `scale`."""

    indices: Array  # of the weights, on the host
    scale: Precision
    # `prior_precision_` reports ``scale.value * unit`` under `label`. Terms may share a label.
    label: Any = None
    unit: Array = 1.0


@dataclass(frozen=True)
class GaussianPrior:
    """Independent normal weights. A weight's precision is its `base` times its term's scale.

    A weight in no term keeps its base precision. A precision of zero is a flat prior. All values
    are in the scaled coordinates of a fit.
    """

    base: Array  # (weights,)
    terms: tuple[PriorTerm, ...]
    # The part of minus the log density that depends on neither the weights nor the scales.
    normalizer: float
    mean: Array = 0.0
    # A sparse matrix that is added to the precision, to correlate weights whose scales are fixed.
    coupling: Array | None = None

    @classmethod
    def of(
        cls, base: Array, terms: Iterable[PriorTerm], flat_normalizer: float, mean: Array = 0.0
    ) -> Self:
        """Build the prior from arrays on the host.

        `flat_normalizer` is minus the log density of the weights whose prior is flat.
        """
        normalizer = 0.5 * float(np.sum(np.log(2 * math.pi / base[base > 0])))
        return cls(base, tuple(terms), normalizer + flat_normalizer, mean)

    def to(self, device: Device) -> Self:
        mean = device.move(self.mean) if np.ndim(self.mean) else self.mean
        return replace(self, base=device.move(self.base), mean=mean)

    @property
    def hyperparameters(self) -> tuple[Precision, ...]:
        return tuple(term.scale for term in self.terms)

    @property
    def values(self) -> dict[str, float]:
        """The value of each term's scale, by name."""
        return {scale.name: scale.value for scale in self.hyperparameters}

    @cached_property
    def scales(self) -> tuple[float, ...]:
        """The value of each term's scale."""
        return tuple(scale.value for scale in self.hyperparameters)

    def with_values(self, values: Mapping[str, float]) -> Self:
        """Return the prior with its learnt scales at these values. The others stay as they are."""
        terms = tuple(
            replace(term, scale=term.scale.at(values[term.scale.name]))
            if term.scale.is_learnt and term.scale.name in values
            else term
            for term in self.terms
        )
        changed = replace(self, terms=terms)
        # Keep this cached index, which is costly for a large network and does not change.
        if "_term_of_weight" in vars(self):
            vars(changed)["_term_of_weight"] = self._term_of_weight
        return changed

    @cached_property
    def _term_of_weight(self) -> Array:
        """Each weight's position in `terms`, or one past the last if it is in none."""
        positions = np.full(self.base.shape[0], len(self.terms), dtype=np.int32)
        for position, term in enumerate(self.terms):
            positions[term.indices] = position
        return device_of(self.base).move(positions)

    @cached_property
    def scaled_base(self) -> Array:
        """The base precisions of the weights that are in a term, and zero for the others."""
        return namespace(self.base).where(self._term_of_weight < len(self.terms), self.base, 0.0)

    def precisions_at(self, scales: Sequence[float]) -> Array:
        """Return each weight's precision, given a scale for each term."""
        if all(scale == 1 for scale in scales):
            return self.base
        if len(scales) == 1:  # This uploads nothing to a device.
            is_scaled = self._term_of_weight == 0
            return namespace(self.base).where(is_scaled, float(scales[0]) * self.base, self.base)
        factors = like((*scales, 1.0), self.base)
        return self.base * namespace(factors).take(factors, self._term_of_weight)

    @cached_property
    def precisions(self) -> Array:
        """Each weight's precision at the prior's own scales."""
        return self.precisions_at(self.scales)

    def site(self, q: Gaussian, precisions: Array) -> Natural:
        """Return the prior's site at q, for these precisions of the weights."""
        site = q.diagonal_site(precisions * (q.mean - self.mean), precisions)
        return site if self.coupling is None else site + coupling_site(self.coupling, q)

    def times(self, vector: Array, precisions: Array) -> Array:
        """Multiply a vector by the prior's precision matrix, given the weights' `precisions`."""
        return precisions * vector + (0.0 if self.coupling is None else self.coupling @ vector)

    def energies_under(self, q: Gaussian, *, at_mean: bool = False) -> list[float]:
        """Return the `energies` averaged over q, or at its mean. The last includes the coupling."""
        own = q.on_host if device_of(self.base).is_host else q
        energies = self.energies((own.mean - self.mean) ** 2 + (0.0 if at_mean else own.variance))
        if self.coupling is not None:
            linear, *curvature = coupling_site(self.coupling, q).parts
            spread = q.covariance.trace_with(*curvature) if curvature and not at_mean else 0.0
            energies[-1] += (spread - float(linear @ q.mean)) / 2
        return energies

    def term_sums(self, values: Array) -> list[float]:
        """Return the sum of `values` ``(weights,)`` within each term.

        One more sum follows, over the weights that are in no term.
        """
        device, n_sums = device_of(values), len(self.terms) + 1
        if device.is_host:
            return np.bincount(self._term_of_weight, values, n_sums).tolist()
        xp, positions = device.xp, self._term_of_weight
        sums = [xp.sum(xp.where(positions == each, values, 0.0)) for each in range(n_sums)]
        return to_host(xp.stack(sums)).tolist()

    def energies(self, squares: Array) -> list[float]:
        """Return the `term_sums` of half the base precisions times the weights' `squares`.

        The squares are those of the distances from `mean`, or their expectations under q.
        """
        return [total / 2 for total in self.term_sums(self.base * squares)]

    def loss_at(self, energies: Sequence[float], scales: Sequence[float]) -> float:
        """Return minus the log density of the weights, given their `energies` and the scales."""
        total = self.normalizer + energies[-1]
        for term, energy, scale in zip(self.terms, energies, scales, strict=False):
            total += scale * energy - term.scale.count / 2 * math.log(scale)
        return total

    def expected_loss(self, squares: Array) -> float:
        """Return minus the log density at the prior's own scales, given the weights' `squares`."""
        return self.loss_at(self.energies(squares), self.scales)

    def reported(self) -> dict[Any, Array]:
        """Return the precisions in the units of `prior_precision`, by label."""
        by_label = dict[Any, list[Array]]()
        for term in self.terms:
            by_label.setdefault(term.label, []).append(term.scale.value * term.unit)
        return {label: np.asarray(v if len(v) > 1 else v[0]) for label, v in by_label.items()}


def coupling_site(coupling: Array, q: Gaussian) -> Natural:
    """Return the site of a prior's sparse `coupling` at q. The weights in it have a mean of 0."""
    structure, gradient = q.covariance.structure, coupling @ q.mean
    if isinstance(q, MeanOnlyGaussian):
        return Natural((-gradient,))
    size = structure.block_size(q.mean.size)
    blocks = [coupling[at : at + size, at : at + size] for at in range(0, q.mean.size, size)]
    return Natural((-gradient, structure.matrix(np.stack([each.toarray() for each in blocks]))))
