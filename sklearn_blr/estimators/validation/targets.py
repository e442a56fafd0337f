"""Check a regressor's y against its likelihood, and bring it into a form of `data.target`."""

from __future__ import annotations

import numpy as np

from sklearn_blr.backend import Array, namespace, to_host
from sklearn_blr.backend.checks import real_target
from sklearn_blr.data import Batch, BlockHint, Source
from sklearn_blr.data.target import Known, check_bounds, listed_rows, shifted_values, values_of
from sklearn_blr.estimators.validation.inputs import check_real_target
from sklearn_blr.likelihoods.traits import Traits

# For each support: whether y may lie at an end of its range, what it must be, and the way out.
_SUPPORTS = {
    "counts": (True, "counts", "Drop such rows, or use likelihood='gaussian' or 'student_t'."),
    "amounts": (True, "amounts that are not negative", "Drop such rows, or use 'student_t'."),
    "positive": (
        False,
        "a positive y",
        "Drop such rows, or use 'tweedie' for amounts with zeros, 'negative_binomial' for counts.",
    ),
    "shares": (
        False,
        "shares strictly between 0 and 1",
        "If they are successes out of trials, use 'binomial'. If they were rounded to 0 or 1, give "
        "their bounds to Censored('beta').",
    ),
    "proportions": (True, "a y from 0 to 1, because its link is 'logit'", "Rescale y."),
}
# Bounds that are closer than this share of their size count as a value that was seen. The
# probability between them would be lost in rounding.
_SAME_BOUND = 1e-9


def check_support(y: Array, traits: Traits) -> None:
    """Raise if y has a value outside the support of the likelihood."""
    if traits.support not in _SUPPORTS:
        return
    (has_ends, expected, advice), (low, high) = _SUPPORTS[traits.support], traits.limits
    high = np.inf if traits.sizes == "trials" else high
    is_bad = (y < low) | (y > high) if has_ends else (y <= low) | (y >= high)
    if is_bad.any():
        row = int(is_bad.argmax())
        found = (
            f"y is negative in row {row} ({y[row]:g})"
            if y[row] < 0
            else f"row {row} has {y[row]:g}"
        )
        others = f" (see {listed_rows(is_bad)})" if is_bad.sum() > 1 else ""
        raise ValueError(
            f"likelihood={traits.name!r} needs {expected}, but {found}{others}. {advice}"
        )


@np.errstate(invalid="ignore")
def encoded_target(y: Array, traits: Traits) -> Array:
    """Return y on the host as float64, with a typical value in front of any bounds."""
    if not traits.has_bounds:
        check_support(y := check_real_target(y), traits)
        return y
    check_bounds(y := real_target(y))
    (lowest, highest), (low, high) = traits.limits, y.T
    # An interval must reach into y's range. The value 0.5 lies within every range.
    check_support(np.select([high <= lowest, low >= highest], [high, low], 0.5), traits)
    # A bound at or beyond the end of y's range says nothing, as if it were open.
    low, high = np.where(low <= lowest, -np.inf, low), np.where(high >= highest, np.inf, high)
    if (is_unknown := np.isinf(low) & np.isinf(high)).any():
        raise ValueError(
            f"Both bounds are open in {listed_rows(is_unknown)} of y, which says nothing. Drop "
            "those rows."
        )
    values = np.select([np.isinf(low), np.isinf(high)], [high, low], low / 2 + high / 2)
    check_real_target(values)
    is_seen = high - low <= _SAME_BOUND * np.abs(values)
    return np.stack([values, *np.where(is_seen, values, [low, high])], axis=1)


def with_known(y: Array, known: Known, traits: Traits) -> tuple[Array, Array | None]:
    """Return y with any sizes of the rows, and the offset that is left for the fit.

    Under an identity link the offset is subtracted from y, which keeps least squares exact.
    """
    offset, xp = known.offset, namespace(y)
    if offset is not None and traits.link == "identity":
        y, offset = shifted_values(y, -values_of(offset)), None
    if traits.sizes == "trials":
        trials = 1.0 if known.size is None else known.size
        if bool(xp.any(y > trials)):
            advice = (
                "Correct those rows"
                if known.size is not None
                else "Name the trials' column as exposure_col"
            )
            raise ValueError(
                f"y has more successes than trials in {listed_rows(to_host(y > trials))}. {advice}."
            )
    return y if known.size is None else xp.stack([y, known.size], axis=1), offset


def refuse_one_sided(rows: Source) -> None:
    """Raise if every row of a censored y is open on the same side, so that no fit is finite."""

    def closed(batch: Batch) -> tuple[Array]:
        xp = namespace(batch.y)
        return (batch.weight @ xp.astype(xp.isfinite(batch.y[:, 1:]), xp.float64),)

    (totals,) = rows.sum(closed, BlockHint(32, n_sums=2))
    if not totals.all():
        side, bound = ("left", "an upper") if totals[1] else ("right", "a lower")
        raise ValueError(
            f"All {rows.n_rows:,} rows of y are censored on the {side}: each has only {bound} "
            "bound, so nothing says how far beyond it y lies. Add rows whose y was seen."
        )
