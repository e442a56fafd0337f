"""The outputs of a fitted linear model, which are Gaussian because its weights are."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from sklearn_blr.backend import HOST, Array, Device, device_of, like, namespace
from sklearn_blr.backend.sparse import dense
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import RowVariance, StoredCovariance
from sklearn_blr.families.fitted import Draws
from sklearn_blr.likelihoods.gaussian import variance_inflation
from sklearn_blr.models.new_levels import NewLevels, NewRows
from sklearn_blr.models.outputs import Outputs, Summaries, finite, map_rows, unchanged


def noise_variance_ratios(dof: float | None, n_samples: int, rng: np.random.Generator) -> Array:
    """Draw the noise variance as a multiple of its mean. Without `dof` it is known."""
    return np.ones(n_samples) if dof is None else (dof - 2) / rng.chisquare(dof, n_samples)


@dataclass(frozen=True)
class WeightUncertainty:
    """The covariance of a component's weights, including the uncertainty of a learnt noise.

    In a direction that the rows determine, the variance is proportional to the noise variance. A
    learnt noise variance is itself uncertain, which gives the weights the tails of a Student-t.
    """

    covariance: StoredCovariance
    noise_dof: float | None = None
    noise_shares: Array = None  # the share of each direction's variance that scales with the noise

    @classmethod
    def with_learnt_noise(
        cls, covariance: StoredCovariance, prior_precisions: Array, scales: Array, dof: float
    ) -> Self:
        """Return q's `covariance` with the Student-t variance inflation for `dof` applied.

        Each output's weights are also multiplied by its entry of `scales`.
        """
        inflation = variance_inflation(dof)
        data_shares = np.clip(1 - covariance.prior_shares(prior_precisions), 0, 1)
        shares = inflation * data_shares / (1 + data_shares * (inflation - 1))
        factors = 1 / np.sqrt(1 - shares * (1 - 1 / inflation))
        return cls(covariance.scaled(scales).scale_directions(factors), dof, shares)

    @property
    def noise_dependent(self) -> StoredCovariance:
        """The part of the covariance that is proportional to the noise variance."""
        return self.covariance.seen_by_rows().scale_directions(np.sqrt(self.noise_shares))

    def sample(self, rng: np.random.Generator, noise_ratios: Array) -> Array:
        """Draw ``(weights, draws)`` around zero, given each draw's `noise_variance_ratios`."""
        factors = None
        if self.noise_dof is not None:
            factors = np.sqrt(1 + self.noise_shares[:, None] * (noise_ratios - 1))
        return self.covariance.sample(rng, noise_ratios.size, factors)


class LinearOutputs(Outputs):
    """The `Outputs` of a linear model whose weights have this `mean` and `covariance`."""

    def __init__(
        self,
        scaling: Scaling,
        mean: Array,
        covariance: StoredCovariance,
        prior_precisions: Array,
        noise_dof: float | None,
        new_levels: NewLevels | None = None,
    ) -> None:
        weights = mean.reshape(-1, scaling.design.width)
        super().__init__(scaling, len(weights))
        # The weights of the scaled columns, of shape (outputs, width), for outputs in y's units.
        self.weights = weights * self.output_scales[:, None]
        self._covariance = covariance
        self._prior = prior_precisions
        self._noise_dof = noise_dof
        self._new_levels = new_levels and new_levels.scaled(self.output_scales)

    @cached_property
    def uncertainty(self) -> WeightUncertainty:
        """The uncertainty of `weights`, in the same units."""
        covariance, scales = self._covariance, self.output_scales
        if self._noise_dof is None:
            return WeightUncertainty(covariance.scaled(scales))
        return WeightUncertainty.with_learnt_noise(covariance, self._prior, scales, self._noise_dof)

    @cached_property
    def _host_variance(self) -> RowVariance:
        return self.uncertainty.covariance.output_variance(len(self.weights), HOST)

    def mean(self, X: Array) -> Array:
        return self._outputs(X, self.weights, self.output_centers)

    def _outputs(self, X: Array, weights: Array, centers: Array) -> Array:
        """Return the outputs (n, k) for k rows of `weights`, each plus its entry of `centers`."""
        device = device_of(X)
        design = self.design.to(device)
        weights, centers = device.move(weights), device.move(centers)

        def block(rows: Array) -> tuple[Array]:
            return (finite(design.outputs(rows, weights)) + centers,)

        return map_rows(X, design.width + weights.shape[0], block, stays_sparse=True)[0]

    def map_moments(
        self, X: Array, function: Summaries = unchanged, covariance: StoredCovariance | None = None
    ) -> list[Array]:
        """Apply `function` to the mean and variance of the outputs, a block of rows at a time.

        A given `covariance` replaces that of the weights, and of any new levels.
        """
        device = device_of(X)
        design, weights = self.design.to(device), device.move(self.weights)
        centers = like(self.output_centers, weights)
        if covariance is None and device == HOST:
            forms = self._host_variance
        else:
            forms = (covariance or self.uncertainty.covariance).output_variance(
                len(self.weights), device
            )

        new_levels = self._new_levels.to(device) if self._new_levels and not covariance else None

        def block(rows: Array) -> Iterable[Array]:
            scaled = design.rows(rows)
            variance = finite(forms.variance(scaled))
            variance = new_levels.added_to(variance, scaled) if new_levels else variance
            return function(scaled @ weights.T + centers, variance)

        stays_sparse = forms.sparse_sums(design.width, device) is not None
        return map_rows(X, forms.values_per_row, block, stays_sparse=stays_sparse)

    def training_moments(self, X: Array) -> list[Array]:
        """Return the mean and variance at the training rows, which lie within the row space."""
        return self.map_moments(X, covariance=self.uncertainty.covariance.seen_by_rows())

    def noise_dependent_variance(self, X: Array) -> Array:
        covariance = self.uncertainty.noise_dependent
        return self.map_moments(X, lambda _, variance: (variance[:, 0],), covariance)[0]

    def sample(
        self,
        X: Array,
        noise_ratios: Array,
        rng: np.random.Generator,
        new_rows: Sequence[NewRows] | None = None,
    ) -> Array:
        """Draw outputs as any `Outputs` does. `new_rows` is None unless the model has terms."""
        n_samples = noise_ratios.size
        shifts = self.uncertainty.sample(rng, noise_ratios).reshape(*self.weights.shape, n_samples)
        weights = (self.weights[..., None] + shifts).mT.reshape(-1, self.design.width)
        outputs = self._outputs(X, weights, self.output_centers.repeat(n_samples))
        if (new_levels := self._new_levels) is not None:
            # In one draw, all rows share their new level. A draw is then a function of the row.
            effects = new_levels.effects(
                rng.standard_normal((*new_levels.variances.shape, n_samples))
            )
            device = device_of(X)
            design, new_levels = self.design.to(device), new_levels.to(device)
            (is_new,) = map_rows(
                X,
                design.width,
                lambda rows: (new_levels.is_new(design.rows(rows)),),
                stays_sparse=True,
            )
            outputs = outputs + is_new @ device.move(
                effects.swapaxes(0, 1).reshape(is_new.shape[1], -1)
            )
        outputs = namespace(outputs).reshape(outputs, (X.shape[0], -1, n_samples))
        seed = 0 if new_rows is None else int(rng.integers(2**63))
        for each in new_rows or ():
            selector = sparse.eye_array(self.design.width, format="csr")[each.columns]
            covariance = self.uncertainty.covariance.dense_after(selector)
            changes = np.zeros(outputs.shape)
            changes[each.rows] = each.changes(shifts[:, each.columns], covariance, seed)
            outputs = outputs + like(changes, outputs)
        return outputs


class DrawnOutputs(LinearOutputs):
    """The `Outputs` of a linear model whose posterior is a set of draws."""

    def __init__(
        self, scaling: Scaling, q: Draws, prior_precisions: Array, new_levels: NewLevels | None
    ) -> None:
        super().__init__(scaling, q.mean, q.covariance, prior_precisions, None, new_levels)
        # The draws of `weights`, and then of a new level of each factor: (outputs, columns, draws).
        draws = q.values.T.reshape(*self.weights.shape, -1) * self.output_scales[:, None, None]
        # Their first quarter is enough for most predictions.
        leading = draws[..., : -(-len(q.values) // 4)]
        if scaling.target is not None:  # Under an identity link, `predict` gives the mean of all.
            leading = leading - leading.mean(axis=2, keepdims=True) + self.weights[..., None]
        if self._new_levels is not None:
            shape = self._new_levels.variances.shape
            draws, leading = (
                np.hstack([each, self._new_levels.effects(_normal_scores(shape, each.shape[2]))])
                for each in (draws, leading)
            )
        self.all_draws, self.leading_draws = draws, leading

    def _dense_rows(self, device: Device) -> Callable[[Array], Array]:
        """Return the function from rows of X to the columns that the draws multiply."""
        design = self.design.to(device)
        new_levels = self._new_levels and self._new_levels.to(device)

        def rows_of(X: Array) -> Array:
            rows = dense(design.rows(X))
            finite(rows * rows)  # Refuse the rows whose variance a Gaussian would refuse.
            return device.xp.concat([rows, new_levels.is_new(rows)], axis=1) if new_levels else rows

        return rows_of

    def map_design_rows(self, X: Array, function: Summaries) -> list[Array]:
        """Apply `function` to the columns that the draws multiply, a block of rows at a time."""
        rows_of = self._dense_rows(device_of(X))
        return map_rows(X, 4 * self.design.width, lambda rows: function(rows_of(rows)))

    def map_draws(self, X: Array, function: Summaries) -> list[Array]:
        """Apply `function` to the outputs ``(rows, outputs, draws)`` at the `leading_draws`."""
        device = device_of(X)
        rows_of, draws = self._dense_rows(device), device.move(self.leading_draws)
        centers = device.move(self.output_centers[:, None])

        def block(rows: Array) -> Iterable[Array]:
            return function(device.xp.permute_dims(rows_of(rows) @ draws, (1, 0, 2)) + centers)

        return map_rows(X, self.design.width + 4 * self.leading_draws[:, 0].size, block)


def _normal_scores(shape: tuple[int, ...], n_draws: int) -> Array:
    """Return evenly spaced quantiles of a standard normal, in `shape` different fixed orders."""
    scores = np.tile(ndtri((np.arange(n_draws) + 0.5) / n_draws), (*shape, 1))
    return np.random.default_rng(0).permuted(scores, axis=2)
