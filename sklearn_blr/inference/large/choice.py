"""Decide whether a linear model is fitted as a large one, and with which structure."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.data import Source
from sklearn_blr.data.factors import Indicators
from sklearn_blr.data.scaling import Scaling
from sklearn_blr.families.covariance import Dense, DenseMatrix, GramCurvature
from sklearn_blr.inference.initialize import subsample_stride
from sklearn_blr.inference.large.blocks import Blocks
from sklearn_blr.inference.large.implicit import Implicit
from sklearn_blr.inference.large.rotated import Rotated
from sklearn_blr.inference.large.schur import Schur
from sklearn_blr.inference.large.structure import LargeStructure
from sklearn_blr.inference.plan import AUTO_FULL_WEIGHTS, uses_row_space
from sklearn_blr.inference.problem import AccumulatedSite, Problem
from sklearn_blr.inference.settings import Settings

# The usual solver factorises a full covariance at each of many steps. It is used up to this many
# weights for least squares, which needs one factorisation, and else up to half as many.
_FULL_WEIGHTS = 1024
_FULL_CLASS_WEIGHTS = 256  # The same limit for three or more classes, whose steps cost more.
_SPARSE_BLOCK_WIDTH = 512  # With more sparse columns, inverting the blocks is most of the work.
# A factor is eliminated only from a wider table than this. A narrower table's dense covariance is
# cheap, and can be averaged over hyperparameters exactly.
_LEAST_ELIMINATED_WIDTH = 512
# A `Group` is eliminated past this width, where chains no longer run, if it has slopes or the
# likelihood is not Gaussian. The dense fit and its average would then take seconds.
_LEAST_GROUP_WIDTH = 257
_MOST_CORE_SHARE = 0.8  # of the columns that may remain. With more, elimination saves too little.
# The most numbers in blocks, or in the covariance of a factor with the other weights: 64 MB. A fit
# holds about four such arrays. A sparse X with more stored entries raises the limit to that number.
_MAX_ENTRIES = 2**23
# Correlated slopes need an exact covariance, so they may take this many: 512 MB.
_MAX_CORRELATED_ENTRIES = 2**26
# Blocks are kept if a pass takes at most this many multiplications, or a fifth of a second.
_MAX_BLOCK_WORK = 1e10
# A rotation makes the rows dense, so it is used only if at least this share of X is not zero.
_DENSE_SHARE = 0.1
# The subspace of an implicit covariance holds at most this many numbers, which take 32 MB.
_SUBSPACE_ENTRIES = 2**22
# It has at most this many eigenvectors for each entry of a row, over all outputs, and within these
# bounds. A row with few entries has few strong directions.
_RANK_PER_ENTRY = 0.5
_LEAST_RANK, _MOST_RANK = 2, 256
# The most chosen weights that are exact, over all outputs. Each costs a solve at the end.
_MOST_CHOSEN = 64
# Hyperparameters are learnt from sums over many weights. Random signs for this many weights in all
# give those sums to about 1%, within these bounds on the signs for each weight.
_SIGNED_WEIGHTS = 32_000
_LEAST_SIGNS, _MOST_SIGNS = 2, 8


def with_large_structure(settings: Settings, rows: Source, scaling: Scaling) -> Settings:
    """Return planned settings, changed to a cheaper or more accurate structure if there is one.

    Call this only for covariance_type="auto". It makes a pass if X may have a large factor.
    """
    if settings.hidden_layer_sizes or settings.solver.is_stochastic:
        return settings
    width, n_outputs = scaling.design.width, settings.n_outputs
    is_full = settings.covariance_type == "full"
    has_weighted_classes = (
        settings.traits.is_softmax(settings.n_classes) and settings.class_weights is not None
    )
    if is_full and (
        settings.prior != "gaussian" or settings.minibatch_for(rows.n_rows) or has_weighted_classes
    ):
        return settings  # These need many cheap steps, or a sandwich estimate over all classes.
    large = replace(settings, is_large=True, batch_size=None)
    if (levels := _eliminated_factor(settings, rows, scaling)) is not None:
        return replace(large, covariance_type="schur", eliminated=levels)
    n_weights = n_outputs * width
    most_weights = _most_full_weights(settings)
    if is_full and (n_weights <= most_weights or subsample_stride(rows, n_weights)):
        return settings
    entries_per_row = float(scaling.columns.nonzero.sum())
    is_dense = is_mostly_dense(scaling)
    is_wide = uses_row_space(settings, rows.n_rows, width - scaling.intercept)
    keeps_row_space = is_wide and (is_dense or rows.n_rows <= most_weights)
    # A given prior may be so weak that only the usual solver keeps enough digits.
    if is_full and n_outputs == 1 and (settings.has_given_prior or keeps_row_space):
        return settings
    work = n_outputs * rows.n_rows * (width if is_dense else entries_per_row) ** 2
    if n_outputs == 1:
        # Sparse columns are nearly independent, which suits the implicit covariance.
        has_blocks = is_dense or width <= _FULL_WEIGHTS
    else:
        has_blocks = is_full or (
            work <= _MAX_BLOCK_WORK and (is_dense or width <= _SPARSE_BLOCK_WIDTH)
        )
    if (has_blocks or settings.has_correlations) and n_weights * width <= _most_entries(settings):
        return replace(large, covariance_type="block" if n_outputs > 1 else "full")
    if settings.has_correlations:
        raise ValueError(
            "Correlated slopes need an exact covariance, and this model's would hold more than "
            f"{_MAX_CORRELATED_ENTRIES:,} numbers: it has {n_weights:,} weights, and too many lie "
            "outside its largest Group. Give each Group correlated=False."
        )
    return _with_implicit_structure(settings, scaling)


def _most_entries(settings: Settings) -> int:
    return _MAX_CORRELATED_ENTRIES if settings.has_correlations else _MAX_ENTRIES


def _most_full_weights(settings: Settings) -> int:
    """Return the most weights for which the usual solver keeps a full covariance."""
    if settings.traits.is_softmax(settings.n_classes):
        return _FULL_CLASS_WEIGHTS
    return _FULL_WEIGHTS // (1 if settings.traits.conjugate and not settings.has_hierarchy else 2)


def is_mostly_dense(scaling: Scaling) -> bool:
    return bool(scaling.columns.nonzero.sum() >= _DENSE_SHARE * scaling.design.width)


def _with_implicit_structure(settings: Settings, scaling: Scaling) -> Settings:
    is_narrow = scaling.design.width <= AUTO_FULL_WEIGHTS
    may_rotate = is_mostly_dense(scaling) and is_narrow and not settings.has_hierarchy
    covariance_type = "rotated" if may_rotate else "implicit"
    return replace(settings, is_large=True, batch_size=None, covariance_type=covariance_type)


def keeps_dense_site(settings: Settings, width: int) -> bool:
    """Return whether a stream with one output keeps its discarded rows' whole curvature."""
    return not settings.covariance_is_auto or width**2 <= _MAX_ENTRIES


def with_structure_of(past: AccumulatedSite, settings: Settings) -> Settings:
    """Return a linear stream's settings, with the structure that its discarded rows' site needs."""
    curvature, width = past.site.curvature, past.scaling.design.width
    if isinstance(curvature, GramCurvature):
        return _with_implicit_structure(settings, past.scaling)
    if not isinstance(curvature, DenseMatrix):
        return replace(settings, covariance_type="diag")
    if curvature.structure != Dense(1):
        return replace(settings, covariance_type="block", is_large=settings.covariance_is_auto)
    is_plain = settings.prior == "gaussian" and not settings.has_given_prior
    is_large = settings.n_outputs == 1 and width > _most_full_weights(settings) and is_plain
    if settings.covariance_is_auto:
        return replace(settings, covariance_type="full", is_large=is_large)
    return settings


def _eliminated_factor(settings: Settings, rows: Source, scaling: Scaling) -> Array | None:
    """Return the largest factor's columns (levels, k), if eliminating them is the cheapest way."""
    width, terms = scaling.design.width, settings.terms
    is_slow = terms and terms.random_effects and (terms.has_slopes or not settings.traits.conjugate)
    if width <= (_LEAST_GROUP_WIDTH if is_slow else _LEAST_ELIMINATED_WIDTH):
        return None
    most_core = max(_most_entries(settings), rows.n_entries or 0) // (settings.n_outputs * width)
    most_core = min(most_core, int(_MOST_CORE_SHARE * width))
    if not settings.has_correlations:
        most_core = min(most_core, AUTO_FULL_WEIGHTS, rows.n_rows)  # Else the row space is smaller.
    candidates = [each.columns for each in terms.random_effects] if terms else []
    among = None if terms is None else terms.index < 0
    indicators = Indicators.of(scaling.columns, settings.group_index, among)
    # Only an intercept can absorb the value that the other levels have.
    can_absorb = scaling.intercept or not indicators.absent.any()
    if can_absorb and width - indicators.columns.size <= most_core:
        candidates.append(indicators.largest_factor(rows)[:, None])
    levels = max(candidates, key=np.size, default=np.zeros(0))
    return levels if 0 < width - levels.size <= most_core else None


def structure_for(problem: Problem) -> LargeStructure:
    """Return the structure that the problem's settings name."""
    settings = problem.settings
    if settings.eliminated is not None:
        return Schur(problem.scaling, settings.eliminated)
    if settings.covariance_type in ("full", "block"):
        # Under an identity link a residual can be far smaller than float32 resolves.
        is_safe = problem.traits.link != "identity" and problem.scaling.design.fits_float32
        return Blocks(allows_float32=is_safe and not problem.rows.is_sparse)
    n_outputs = problem.likelihood.n_outputs
    n_columns = _SUBSPACE_ENTRIES // problem.model.n_weights
    useful = _RANK_PER_ENTRY * problem.scaling.columns.nonzero.sum()
    useful = useful if problem.settings.prior == "gaussian" else problem.prior.width
    rank = int(max(min(useful, _MOST_RANK / n_outputs, n_columns), _LEAST_RANK))
    most = min(_MOST_CHOSEN // n_outputs, n_columns)
    implicit = Implicit(
        rank, _n_signs(problem), *_chosen(problem, most), _common_shifts(problem, most)
    )
    return Rotated.of(problem, implicit) if settings.covariance_type == "rotated" else implicit


def _n_signs(problem: Problem) -> int:
    """Return how many random signs each weight gets while the hyperparameters are learnt."""
    if problem.settings.prior != "gaussian":
        return 0  # Their error would swamp the little that the rows say about a pruned weight.
    n_weights = problem.model.n_weights
    count = np.clip(_SIGNED_WEIGHTS / n_weights, _LEAST_SIGNS, _MOST_SIGNS)
    # With more weights than rows, the prior and a learnt noise are hard to tell apart.
    excess = np.clip(2 * n_weights / problem.rows.n_rows, 1, _MOST_SIGNS)
    return round(count * excess if problem.noise.is_learnt else count)


def _common_shifts(problem: Problem, most: int) -> Array:
    """Return a direction (d,) for each of the largest complete factors, as columns.

    Adding one number to all levels of such a factor changes no row's output.
    """
    terms = problem.settings.terms
    intercepts = [each.columns[:-1, 0] for each in terms.random_effects] if terms else []
    factors = [*problem.factors, *intercepts][:most]
    shifts = np.zeros((problem.prior.width, len(factors)))
    for index, levels in enumerate(factors):
        shifts[levels, index] = 1.0
    return shifts


def _chosen(problem: Problem, most: int) -> tuple[Array, int]:
    """Return the `chosen` and `n_always` of an implicit covariance.

    These are the weights that the others are most correlated with, as far as `most` allows: small
    groups, unshrunk weights, and the few dense columns of a sparse table. The intercept comes last.
    """
    design, groups = problem.scaling.design, problem.settings.group_index
    columns: list[int] = []
    if groups is not None and problem.settings.has_hierarchy:
        sizes = np.bincount(groups[groups >= 0])
        for group in np.argsort(sizes, kind="stable"):
            if len(columns) + sizes[group] <= most:
                columns += np.flatnonzero(groups == group).tolist()
    n_always = len(columns)
    is_unshrunk = problem.prior.shrunk[: design.scale.size] == 0
    for is_wanted in (is_unshrunk, problem.scaling.columns.nonzero >= _DENSE_SHARE):
        wanted = np.setdiff1d(np.flatnonzero(is_wanted), columns).tolist()
        if len(columns) + len(wanted) <= most:
            columns += wanted
    chosen = np.zeros((design.width, len(columns)))
    chosen[columns, np.arange(len(columns))] = 1
    if design.intercept:
        chosen = np.hstack([chosen, design.to_user_units()[[-1]].toarray().T])
    return chosen, n_always
