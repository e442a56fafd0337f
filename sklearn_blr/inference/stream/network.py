"""Refit a network on its recent rows, and on a summary of the discarded ones.

While the new rows are like the earlier ones, the summary is a site: a quadratic in the weights. But
a site ties the network to its earlier weights, and so to features that suit only the earlier rows.
So when the rows change, the network is fitted to synthetic rows instead. They are drawn from the
cells and labelled by the last refit, as in pseudo-rehearsal (Robins, 1995) and in Khan and
Swaroop's (2021) knowledge-adaptation priors. That fit then gives the next site.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.special import softmax
from sklearn_blr.data import Rows
from sklearn_blr.data.buffer import BUFFER_ROWS, joined
from sklearn_blr.data.cells import Cells, kind_for
from sklearn_blr.data.columns import ColumnStatistics
from sklearn_blr.data.target import added_offset
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.fit import fit
from sklearn_blr.inference.plan import AUTO_FULL_WEIGHTS
from sklearn_blr.inference.problem import AccumulatedSite, Problem, build_problem
from sklearn_blr.inference.settings import Settings
from sklearn_blr.inference.stream.cell_targets import with_labels
from sklearn_blr.inference.stream.past import accumulated_site
from sklearn_blr.inference.stream.stand_in import cell_columns
from sklearn_blr.inference.stream.summary import Summary, cells_with, n_cell_columns, scaling_with
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.links import inverse_link
from sklearn_blr.likelihoods.row_fits import RowFits
from sklearn_blr.likelihoods.softmax import one_hot
from sklearn_blr.result import FitResult

# Gauss-Newton gets as many synthetic rows as there were discarded ones, within these bounds. More
# would pin the function down better, and make each of its steps slower.
_LEAST_SYNTHETIC_ROWS, _MOST_SYNTHETIC_ROWS = 256, 3072
# A minibatch solver's steps cost the same on any number of rows. It gets so many for each discarded
# one, up to these numbers of rows and of entries.
_MINIBATCH_FACTOR, _MINIBATCH_ROWS, _MINIBATCH_ENTRIES = 8, 12_000, 2**23
# Rows differ from the earlier ones if a mean has moved by so many sds and so many standard errors.
_LEAST_SHIFT, _SHIFT_ERRORS = 0.25, 6.0
_LEAST_SITE_ROWS = 256  # A site of fewer rows, and their scaling, are too rough to keep.
# Synthetic rows need cells with this share of the earlier rows. Those of a `fit` are in no cell.
_LEAST_COVERED_SHARE = 0.8
_CELLS_PER_CLASS = 4  # With one Gaussian for a class, a network could keep only quadratic borders.
# A synthetic row's class is its cell's with this probability, and else the last refit's. The cells
# still know what the network has not learnt yet, and the network knows what is not Gaussian.
_CELL_LABEL_SHARE = 0.5
_NEGLIGIBLE_PROBABILITY = 1e-4  # A less probable label gets no row.
_BRACKET = 10.0  # A loss's minimum is sought within so many sds of y from the output.


def refit_network(
    summary: Summary, rows: Rows, settings: Settings, previous: FitResult | None, *, discards: bool
) -> tuple[FitResult, Summary | None]:
    """Return what `refit_linear` does, for a network."""
    past, cells = summary.past, summary.cells
    if past is None:
        result = fit(
            build_problem(rows, scaling_with(rows, settings, None, 0.0), settings), previous
        )
    elif cells is None or previous is None or not _needs_rehearsal(past, cells, rows, settings):
        # A network's site cannot follow a change of scale.
        result = fit(build_problem(rows, past.scaling, settings, past), previous)
    else:
        whole = cells.faded(past.weight / cells.total)  # They stand for rows in no cell too.
        synthetic = _synthetic_rows(whole, _n_synthetic_rows(cells, settings), previous, rows)
        scaling = scaling_with(rows, settings, past.scaling, past.weight)
        problem = build_problem(joined((synthetic, rows), rows.device), scaling, settings)
        result = _fit_with_rehearsal(problem, rows, previous)
    if not discards:
        return result, None
    if (size := n_cell_columns(rows, settings)) <= AUTO_FULL_WEIGHTS:
        cells = cells or Cells.empty(kind_for(size, max(settings.n_classes, 1)), size)
        cells = cells_with(cells, rows, result, _CELLS_PER_CLASS)
    return result, Summary(accumulated_site(result, settings), cells)


def _needs_rehearsal(past: AccumulatedSite, cells: Cells, rows: Rows, settings: Settings) -> bool:
    """Return whether the site is too young or the `rows` too different, if there are cells.

    The rows are compared with the cells by the mean of each column, and by each class's share.
    """
    if cells.total < _LEAST_COVERED_SHARE * past.weight:
        return False
    if past.weight < _LEAST_SITE_ROWS:
        return True
    sample = rows.every(rows.n_rows // BUFFER_ROWS | 1).mapped(to_host)
    new, means = cell_columns(sample, settings.traits, keeps_sparse=False), cells.means
    variances = np.average(cells.variances, axis=0, weights=cells.counts)
    if n_classes := settings.n_classes:
        new = np.hstack([new, one_hot(sample.y, n_classes)])
        means = np.hstack([means, one_hot(cells.labels.astype(float), n_classes)])
        variances = np.append(variances, np.zeros(n_classes))
    weight = sample.batch(slice(None)).weight + 1e-300
    old_mean, new_mean = np.average(means, 0, cells.counts), np.average(new, 0, weight)
    variances += np.average((means - old_mean) ** 2, 0, cells.counts)
    variances = np.maximum(variances, np.average((new - new_mean) ** 2, 0, weight))
    least_shift = max(_LEAST_SHIFT, _SHIFT_ERRORS / sample.n_rows**0.5)
    return bool(
        np.any((new_mean - old_mean) ** 2 > least_shift**2 * variances + 1e-24 * old_mean**2)
    )


def _outputs(result: FitResult, X: Array, offset: Array | None) -> Array:
    """Return the scaled outputs (n, K) at the mean weights, for rows on the host."""
    trace = result.model.forward(result.mode.q.mean, result.scaling.design.features(X))
    return added_offset(trace.outputs, offset)


def _n_synthetic_rows(cells: Cells, settings: Settings) -> int:
    if not settings.solver.is_stochastic:
        return int(np.clip(cells.total, _LEAST_SYNTHETIC_ROWS, _MOST_SYNTHETIC_ROWS))
    most = min(_MINIBATCH_ROWS, _MINIBATCH_ENTRIES // cells.means.shape[1])
    return int(np.clip(_MINIBATCH_FACTOR * cells.total, _LEAST_SYNTHETIC_ROWS, most))


def _synthetic_rows(cells: Cells, n_rows: int, teacher: FitResult, like: Rows) -> Rows:
    """Return rows from the cells, whose loss is least at the `teacher`'s outputs."""
    columns, weight, cell = cells.sample(n_rows)
    X, offset = columns[:, : like.X.shape[1]], None
    X = _with_two_values(X, cells, cell, teacher.scaling.columns)
    if like.offset is not None:
        offset = columns[:, like.X.shape[1]]
        offset = (
            offset if like.offset.ndim == 1 else np.outer(offset, np.eye(1, like.offset.shape[1]))
        )
    index, y, shares = _labels(teacher, _outputs(teacher, X, offset), cells.labels[cell])
    if not teacher.n_classes:
        y = with_labels(y, cells.labels[cell][index], teacher.traits, is_seen=True)
    return Rows(X[index], y, weight[index] * shares, None if offset is None else offset[index])


def _with_two_values(X: Array, cells: Cells, cell: Array, statistics: ColumnStatistics) -> Array:
    """Return synthetic rows in which a column that had two values again has only those.

    The Gaussian is cut where the higher value gets its share of each row's `cell`.
    """
    (columns,) = np.nonzero(statistics.is_two_valued)
    low, high, means = statistics.low[columns], statistics.high[columns], cells.means[:, columns]
    stds = np.sqrt(cells.variances[:, columns]) + 1e-9 * (high - low)
    cuts = means - stds * ndtri(np.clip((means - low) / (high - low), 0.0, 1.0))
    X = X.copy()
    X[:, columns] = np.where(X[:, columns] > cuts[cell], high, low)
    return X


def _labels(teacher: FitResult, outputs: Array, classes: Array) -> tuple[Array, Array, Array]:
    """Return one or two values of y for each row: the row's index, y, and its share of the row."""
    likelihood, scaling, index = teacher.likelihood, teacher.scaling, np.arange(len(outputs))
    if teacher.n_classes:
        y, shares = _two_classes(teacher, outputs, classes)
        is_used = shares > _NEGLIGIBLE_PROBABILITY
        return np.tile(index, 2)[is_used], y[is_used].astype(float), shares[is_used]
    likelihood, link = likelihood.uncensored, teacher.traits.link
    if link != "identity" and likelihood.n_outputs == 1:
        return index, inverse_link(link, outputs[:, 0]), np.ones(index.size)
    if link != "identity":  # No single y has its least loss at both outputs, so y is drawn.
        y = likelihood.draw(outputs[..., None], np.random.default_rng(0))[:, 0]
        return index, y, np.ones(index.size)
    if likelihood.n_outputs == 1:
        y, shares = outputs[:, 0] + _resting_residual(likelihood), np.ones(index.size)
    else:  # The second output is the log of y's sd, which a pair of values can show.
        y = (outputs[:, 0] + np.outer([-1, 1], np.exp(outputs[:, 1]))).ravel()
        index, shares = np.tile(index, 2), np.full(y.size, 0.5)
    return index, scaling.target_center + scaling.target_scale * y, shares


def _two_classes(teacher: FitResult, outputs: Array, classes: Array) -> tuple[Array, Array]:
    """Return each row's most probable class and then one of the others, with their shares."""
    if teacher.n_classes == 2:  # Under any loss, these shares cancel the two labels' gradients.
        pulls = [
            np.abs(teacher.likelihood.terms(np.full(len(outputs), label), outputs).gradient[:, 0])
            for label in (1.0, 0.0)
        ]
        probabilities = np.stack(pulls, axis=1) + 1e-300
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    else:
        probabilities = softmax(teacher.likelihood.to_logits(outputs[..., None])[..., 0], axis=1)
    probabilities *= 1 - _CELL_LABEL_SHARE
    probabilities[np.arange(classes.size), classes] += _CELL_LABEL_SHARE
    first, top = probabilities.argmax(axis=1), probabilities.max(axis=1)
    scores = np.log(probabilities) + np.random.default_rng(0).gumbel(size=probabilities.shape)
    scores[np.arange(first.size), first] = -np.inf
    return np.append(first, scores.argmax(axis=1)), np.append(top, 1 - top)


def _resting_residual(likelihood: ObservationModel) -> float:
    """Return y less the output at which the loss has no slope. That is 0 for a symmetric loss."""

    def slope(y: float) -> float:
        return float(likelihood.terms(np.array([y]), np.zeros((1, 1))).gradient[0, 0])

    has_root = slope(0.0) != 0 and slope(-_BRACKET) * slope(_BRACKET) < 0
    return float(brentq(slope, -_BRACKET, _BRACKET)) if has_root else 0.0


def _fit_with_rehearsal(problem: Problem, real: Rows, previous: FitResult) -> FitResult:
    """Fit with the likelihood's values fixed, and then update them from the `real` rows alone.

    The synthetic rows have no noise, so they say nothing about those values.
    """
    ratio = (problem.scaling.target_scale / previous.scaling.target_scale) ** 2
    values = previous.likelihood.values | {
        "noise_precision": previous.likelihood.noise.value * ratio
    }
    likelihood = problem.likelihood.with_values(
        {p.name: values[p.name] for p in problem.likelihood.hyperparameters if p.is_learnt}
    )
    result = fit(replace(problem, likelihood=likelihood.fixed_at(likelihood.values)), previous)
    if likelihood.learnt is None and not likelihood.noise.is_learnt:
        return result
    batch, scaling = real.mapped(to_host).batch(slice(None)), problem.scaling
    mean, variance = result.outputs_of(result.mode).map_moments(batch.X)
    scales, centers = scaling.output_map(mean.shape[1])
    mean, y = (batch.shifted(mean) - centers) / scales, scaling.scaled_y(batch.y)
    variance = (np.linalg.diagonal(variance) if variance.ndim == 3 else variance) / scales**2
    share = real.total_weight / problem.total_weight
    if likelihood.learnt is None:
        squares = 2 * np.average(
            likelihood.expected_terms(y, mean, variance).loss, weights=batch.weight
        )
        noise = 1 / (share * squares + (1 - share) / likelihood.noise.value)
        likelihood = likelihood.with_noise(
            min(noise, likelihood.noise.high), likelihood.noise.count
        )
    else:
        fits = RowFits(Rows(np.hstack([mean, variance]), y, batch.weight), problem.temperature)
        best = likelihood.updated(fits)[0]
        assert best.learnt is not None
        likelihood = best.moved_to(best.learnt.averaged(likelihood.values, share))
    return result.with_only(
        replace(result.mode, likelihood=likelihood, data_site=_with_real_loss(result, likelihood))
    )


def _with_real_loss(result: FitResult, likelihood: ObservationModel) -> DataSite:
    """Return the result's site, with the squared residuals that the real rows would have had."""
    site = result.mode.data_site
    assert site is not None
    if not likelihood.noise.is_learnt:
        return site
    return replace(site, loss=result.total_weight / likelihood.noise.value / 2)
