"""Values that are known only to lie between two bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from sklearn_blr.backend import Array, as_float, like, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.data import Source
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.integration import quadrature_terms
from sklearn_blr.likelihoods.log_normal import NormalModel
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.row_terms import RowTerms, by_kind, one_output
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.likelihoods.two_outputs import pair_terms
from sklearn_blr.likelihoods.weibull import WeibullModel
from sklearn_blr.likelihoods.wrappers import WrappedModel, Wrapper

_LEAST_LOG_MASS = -690.0  # A smaller tail underflows.
# A predictive probability below this is mostly the error of the cdf. It is computed on a grid of
# the output's normal scores instead.
_LEAST_MASS, _FAR_SCORES = 1e-7, np.linspace(-24.0, 24.0, 97)


@dataclass(frozen=True)
class CensoredModel(WrappedModel):
    """y has a typical value and the two bounds, which are equal if it was seen."""

    @cached_property
    def traits(self) -> Traits:
        inner = self.inner.traits
        return replace(
            inner,
            name=f"censored({inner.name})",
            has_bounds=True,
            is_coupled=True,
            sizes=None,
            multimodal=False,
            overdispersion_advice=None,
        )

    @property
    def n_outputs(self) -> int:
        return self.inner.n_outputs

    @property
    def is_joint(self) -> bool:
        return self.inner.is_joint

    @property
    def width(self) -> float:
        return self.inner.noise_width

    @property
    def for_first_precision(self) -> Self:
        return replace(self, inner=self.inner.for_first_precision)

    def initial_output(self, rows: Source) -> float:
        return self.inner.initial_output(rows)

    def at_start(self, fits: RowFits, y: Array, weight: Array, output: float) -> Self:
        """Start from the values that suit the typical values, as if those had been seen."""
        seen = fits.cache.altered(lambda part: replace(part, y=part.y[:, 0]))
        inner = replace(self.inner, least_noise=self.least_noise)
        return self.with_values(inner.at_start(replace(fits, cache=seen), y, weight, output).values)

    def _log_mass(self, y: Array, *outputs: Array) -> tuple[Array, Array, Array]:
        """Return the log probability between y's bounds, and the share that each bound moves.

        That share is the rate at which mass crosses the bound as f0 rises, over the probability.
        """
        xp, value = namespace(outputs[0]), y[:, 0]
        logs = []
        for bound, below, above in ((y[:, 1], -math.inf, 0.0), (y[:, 2], 0.0, -math.inf)):
            is_open = xp.isinf(bound)
            if bool(xp.all(is_open)):
                zero = 0 * outputs[0]
                logs.append([zero + below, zero + above, zero - math.inf])
                continue
            found: Any = self.inner.log_tails(xp.where(is_open, value, bound), *outputs)
            # Where a tail underflows, the rate at its bound is of about the same size.
            floor = xp.minimum(xp.maximum(found[2], -1e300), _LEAST_LOG_MASS)
            found = [xp.where(each > -math.inf, each, floor) for each in found]
            pairs = zip((below, above, -math.inf), found, strict=True)
            logs.append([xp.where(is_open, limit, each) for limit, each in pairs])
        (low_below, low_above, low_rate), (high_below, high_above, high_rate) = logs
        # The difference is taken in the smaller tail, where it keeps its digits.
        is_upper = low_above < high_below
        larger = xp.where(is_upper, low_above, high_below)
        share = -xp.expm1(xp.where(is_upper, high_above, low_below) - larger)
        log_mass = larger + xp.log(xp.maximum(share, 1e-300))
        return log_mass, xp.exp(low_rate - log_mass), xp.exp(high_rate - log_mass)

    def _interval_terms(self, y: Array, f: Array) -> tuple[Array, Array]:
        log_mass, entering, leaving = self._log_mass(y, f)
        return -log_mass, leaving - entering

    def _pair_terms(self, y: Array, f: Array, log_std: Array) -> tuple[Array, Array, Array]:
        """Return the loss and its slopes, if a second output is the log of the noise's scale."""
        xp = namespace(f)
        log_mass, entering, leaving = self._log_mass(y, f, log_std)
        low, high = (xp.where(xp.isinf(y[:, k]), 0.0, y[:, k]) - f for k in (1, 2))
        return -log_mass, leaving - entering, high * leaving - low * entering

    def _kinds(self, y: Array, seen: Any, survived: Any, between: Any) -> Any:
        """Pair each function with the rows that it serves, for `by_kind`."""
        xp, is_seen = namespace(y), y[:, 1] == y[:, 2]
        has_formula = hasattr(self.inner, "survival_terms")
        has_survived = xp.isinf(y[:, 2]) & ~xp.isinf(y[:, 1]) & has_formula
        return (is_seen, seen), (has_survived, survived), (~is_seen & ~has_survived, between)

    def _expected_between(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        if self.n_outputs == 1:
            terms = quadrature_terms(
                lambda f: self._interval_terms(y, f), mean, variance, self.width
            )
            return one_output(*terms)
        widths = namespace(mean).exp(mean[:, 1]), 0.5
        return pair_terms(
            lambda *outputs: self._pair_terms(y, *outputs),
            mean,
            variance,
            widths,
            joint=self.is_joint,
        )

    def _survived(self, y: Array, mean: Array, variance: Array | None = None) -> RowTerms:
        inner: Any = self.inner
        spread = 0.0 if variance is None else variance[:, 0]
        return one_output(*inner.survival_terms(y[:, 1], mean[:, 0], spread))

    def _events(self, y: Array) -> Array | None:
        """Return 1 for an event and 0 for a survival, if one formula serves all rows."""
        xp, is_seen = namespace(y), y[:, 1] == y[:, 2]
        if isinstance(self.inner, WeibullModel) and bool(xp.all(is_seen | xp.isinf(y[:, 2]))):
            return xp.astype(is_seen, xp.float64)
        return None

    def _hazard_terms(self, y: Array, mean: Array, variance: Array, events: Array) -> RowTerms:
        assert isinstance(self.inner, WeibullModel)
        loss, *derivatives = self.inner.hazard_terms(y[:, 0], mean[:, 0], variance, events)
        return one_output(loss + events * self.inner.normalizer(y[:, 0], 1.0), *derivatives)

    def value_derivatives(
        self, y: Array, weight: Array, mean: Array, variance: Array
    ) -> tuple[Array, Array, Array, Array]:
        if (events := self._events(y)) is None:
            return super().value_derivatives(y, weight, mean, variance)
        assert isinstance(self.inner, WeibullModel)
        return self.inner.survival_derivatives(y[:, 0], weight, mean, variance, events)

    def expected_terms(self, y: Array, mean: Array, variance: Array) -> RowTerms:
        if (events := self._events(y)) is not None:
            return self._hazard_terms(y, mean, as_float(variance[:, 0]), events)

        def seen(y: Array, mean: Array, variance: Array) -> RowTerms:
            return self.inner.expected_terms(y[:, 0], mean, variance)

        kinds = self._kinds(y, seen, self._survived, self._expected_between)
        return by_kind(kinds, y, mean, as_float(variance))

    def terms(self, y: Array, outputs: Array) -> RowTerms:
        def seen(y: Array, outputs: Array) -> RowTerms:
            return self.inner.terms(y[:, 0], outputs)

        def between(y: Array, outputs: Array) -> RowTerms:
            xp = namespace(outputs)
            terms = self._expected_between(y, outputs, xp.zeros_like(outputs))
            if self.is_joint or self.n_outputs > 1:  # That Hessian can be indefinite.
                return terms._replace(curvature=seen(y, outputs).curvature)
            return terms._replace(curvature=xp.abs(terms.curvature))

        if (events := self._events(y)) is not None:
            terms = self._hazard_terms(as_float(y), as_float(outputs), 0.0, events)
        else:
            kinds = self._kinds(y, seen, self._survived, between)
            terms = by_kind(kinds, as_float(y), as_float(outputs))
        return RowTerms(*(namespace(outputs).astype(t, outputs.dtype) for t in terms[:3]))

    def _for_chains(
        self, seen: Callable[..., Array], y: Array, outputs: Array, values: Mapping[str, Array]
    ) -> tuple[Array, Array, Any]:
        """Return which rows were seen, `seen` of those, and the loss and slopes of the others."""
        is_seen, model = y[:, 1] == y[:, 2], self.with_values(values)
        function: Any = model._interval_terms if self.n_outputs == 1 else model._pair_terms
        others = function(y[~is_seen], *outputs[..., ~is_seen])
        return is_seen, seen(y[is_seen, 0], outputs[..., is_seen], values), others

    def chain_losses(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        is_seen, own, others = self._for_chains(self.inner.chain_losses, y, outputs, values)
        losses = np.empty(outputs.shape[1:])
        losses[:, is_seen], losses[:, ~is_seen] = own, others[0]
        return losses

    def chain_slopes(self, y: Array, outputs: Array, values: Mapping[str, Array]) -> Array:
        is_seen, own, others = self._for_chains(self.inner.chain_slopes, y, outputs, values)
        slopes = np.empty(outputs.shape)
        slopes[..., is_seen], slopes[..., ~is_seen] = own, others[1:]
        return slopes

    @property
    def uncensored(self) -> ObservationModel:
        return self.inner


def log_interval_mass(
    model: ObservationModel, low: Array, high: Array, mass: Array, *moments: Array
) -> Array:
    """Return the log of `mass` (n, 1), the predictive probability between `low` and `high`.

    Where that is too small to be a difference of cdfs, it is integrated anew.
    """
    xp = namespace(mass)
    logs, rows = xp.log(xp.maximum(mass, 0.0)), (mass < _LEAST_MASS)[:, 0]
    if not bool(xp.any(rows)):
        return logs
    censored = CensoredModel(inner=replace(model, target_scale=1.0))
    low, high, center, sd, *others = (part[rows][:, 0] for part in (low, high, *moments))
    scores = like(_FAR_SCORES[:, None], mass)
    y = xp.stack([xp.where(xp.isinf(low), high, low), low, high], axis=1)
    far = censored._log_mass(y, center + sd * scores, *others[:1])[0] - scores**2 / 2
    step = float(_FAR_SCORES[1] - _FAR_SCORES[0]) / math.sqrt(2 * math.pi)
    logs[rows[:, None]] = sf.log_sum_exp(far, axis=0)[0, :] + math.log(step)
    return logs


class Censored(Wrapper):
    """A continuous y that is known only to lie between two bounds.

    y has two columns, the lower and the upper bound. They are equal where y was seen, and infinite
    where they are open. Predictions describe the value itself.

    Parameters
    ----------
    likelihood : str or an object from `likelihoods`
        "weibull", "log_normal", "gamma", "gaussian", "student_t", "heteroscedastic" or "beta".
    """

    _name = "censored"
    _accepted = (
        "weibull",
        "log_normal",
        "gamma",
        "gaussian",
        "student_t",
        "heteroscedastic",
        "beta",
    )

    def _around(self, inner: ObservationModel) -> ObservationModel:
        if inner.traits.conjugate:
            given = inner.given_values
            inner = NormalModel(*given.values(), fixed=frozenset(given))
        return CensoredModel(inner=inner, fixed=inner.fixed)
