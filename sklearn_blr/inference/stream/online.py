"""Continue a stream with an online solver, which takes each row once and keeps no posterior.

Such a solver bounds the norm of the scaled weights, so its scaling must stay fixed. The first few
rows give a poor scaling, however, and so it is revised until there are enough of them.
"""

from __future__ import annotations

from dataclasses import replace

from sklearn_blr.data import Rows
from sklearn_blr.data.buffer import appended, joined
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.online import online_scaling
from sklearn_blr.inference.problem import AccumulatedSite, build_problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.past import rescaled_site
from sklearn_blr.inference.stream.summary import scaling_with
from sklearn_blr.result import FitResult

_SCALING_ROWS = 256  # They give each column's sd to about 5%.


def continue_online(
    previous: FitResult | None,
    recent: tuple[Rows, ...],
    n_first: int,
    rows: Rows,
    settings: Settings,
) -> tuple[FitResult, tuple[Rows, ...], int]:
    """Return the result after these `rows`, and the new values of `recent` and `n_first`.

    `n_first` counts the stream's rows while its scaling is still revised, and is otherwise 0.
    While `recent` holds them all, the solver starts again on them whenever their number passes a
    power of two. A loaded model has no rows, so its weights are converted to each new scaling.
    """
    count = n_first + rows.n_rows
    is_young = settings.standardize and (previous is None or n_first > 0)
    has_all_rows = is_young and (previous is None or bool(recent))
    kept = appended(recent, rows) if has_all_rows and count < _SCALING_ROWS else ()
    if has_all_rows and count.bit_length() > n_first.bit_length():
        previous, rows = None, joined((*recent, rows), rows.device)
    elif is_young and not has_all_rows and previous is not None:
        previous = _rescaled(previous, rows, settings)
    scaling = previous.scaling if previous else scaling_with(rows, settings, None, 0.0)
    problem = build_problem(rows, online_scaling(scaling, settings, previous), settings)
    return fit(problem, previous), kept, count * (is_young and count < _SCALING_ROWS)


def _rescaled(result: FitResult, rows: Rows, settings: Settings) -> FitResult:
    """Return the solver's state under the scaling of its own rows together with these."""
    site, weight = result.mode.data_site, result.total_weight
    assert site is not None
    scaling = scaling_with(rows, settings, result.scaling, weight)
    moved = rescaled_site(AccumulatedSite(site, result.scaling, weight, {}), scaling, settings).site
    # The curvature only sets the size of the steps, which suits any scaled problem.
    site = replace(site, anchor=moved.anchor, loss=moved.loss)
    return replace(result.with_only(replace(result.mode, data_site=site)), scaling=scaling)
