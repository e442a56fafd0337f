"""Predictions from a `FitResult`.

A *member* is one component of the posterior, with the distribution of the model's outputs under it.
Each member's outputs go through its likelihood, and the results are mixed by the members' weights.
`known` holds any offsets and sizes of the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from sklearn_blr.backend import Array, device_of, like, namespace, to_host
from sklearn_blr.backend.blocks import row_blocks
from sklearn_blr.data.target import NOTHING_KNOWN, Known, added_offset
from sklearn_blr.families.fitted import Draws
from sklearn_blr.families.pieces import piece_moments, piece_weights
from sklearn_blr.likelihoods.probabilities import Probabilities, SoftmaxDraws
from sklearn_blr.models.linear_outputs import DrawnOutputs, LinearOutputs, noise_variance_ratios
from sklearn_blr.models.network.outputs import SampledOutputs
from sklearn_blr.models.new_levels import NewRows
from sklearn_blr.models.outputs import Summaries, unchanged
from sklearn_blr.posterior import GaussianPart, part_of
from sklearn_blr.predictive.compound import distribution_of_y, draws_of_y, mean_of_y, sized
from sklearn_blr.predictive.drawn import DrawnProbabilities
from sklearn_blr.predictive.given_outputs import distribution_given, draws_given
from sklearn_blr.predictive.mixed import (
    MixedProbabilities,
    MixedRegressionDistribution,
    StackedProbabilities,
    average,
    mixed_moments,
)
from sklearn_blr.predictive.regression import RegressionDistribution, student_dof
from sklearn_blr.result import FitResult, Member

# A mixture's class probabilities are computed in blocks of at least this many rows. Each block
# calls every component, so smaller blocks would spend their time on overhead.
_MIN_BLOCK_ROWS = 1024
# The working memory that each output of a row needs, in float64 numbers, mostly for quadrature.
_VALUES_PER_OUTPUT = 256


def _averaged(result: FitResult, function: Callable[[Member], Array]) -> Array:
    """Return the weighted mean of `function` over the members."""
    if not result.is_mixture:
        return function(result.members[0])
    return average(result.member_weights, map(function, result.members))


def mean_outputs(result: FitResult, X: Array) -> Array:
    """Return the posterior mean of the outputs, of shape (n, outputs)."""
    if result.mean_model is not None:
        return result.mean_model.mean(X)
    return _averaged(result, lambda member: member.outputs.mean(X))


def output_moments(result: FitResult, X: Array) -> Sequence[Array]:
    """Return the posterior mean and variance of the outputs."""
    if not result.is_mixture:
        return result.members[0].outputs.map_moments(X)
    moments = (member.outputs.map_moments(X) for member in result.members)
    return mixed_moments(result.member_weights, *zip(*moments, strict=True))


class _Piece(NamedTuple):
    """One Gaussian of the mixture that describes each row's outputs."""

    weight: float
    member: Member
    mean: Array
    variance: Array


def _gaussian_pieces(result: FitResult, X: Array, known: Known) -> Iterator[_Piece]:
    """Yield one piece for each member, or several for a member that consists of draws."""
    for weight, member in zip(result.member_weights.tolist(), result.members, strict=True):
        outputs = member.outputs
        if not isinstance(outputs, DrawnOutputs):
            mean, variance = outputs.map_moments(X)
            yield _Piece(weight, member, added_offset(mean, known.offset), variance)
            continue
        moments = partial(piece_moments, keep_exp_mean=result.traits.link == "log")
        means, variances = outputs.map_draws(X, moments)
        for k, share in enumerate(piece_weights(outputs.leading_draws.shape[2]).tolist()):
            mean = added_offset(means[..., k], known.offset)
            yield _Piece(weight * share, member, mean, variances[..., k])


def target_mean(result: FitResult, X: Array, known: Known) -> Array:
    """Return a regressor's predictive mean, of shape (n,)."""
    if result.traits.link == "identity":
        # The variance is not needed, which saves most of the work.
        return added_offset(mean_outputs(result, X), known.offset)[:, 0]

    return sum(
        piece.weight
        * mean_of_y(
            sized(piece.member.component.likelihood, known.size), piece.mean, piece.variance
        )
        for piece in _gaussian_pieces(result, X, known)
    )


def target_moments(
    result: FitResult, X: Array, known: Known, *, epistemic: bool
) -> tuple[Array, Array]:
    """Return a regressor's predictive mean and standard deviation, each of shape (n,)."""
    if not result.traits.conjugate:
        distribution = target_distribution(result, X, known, epistemic=epistemic)
        return distribution.mean(), distribution.std()
    # The degrees of freedom are not needed, which saves a second pass over the rows.
    mean, variance = (moment[:, 0] for moment in output_moments(result, X))
    noise = 0.0 if epistemic else _averaged(result, lambda m: m.component.likelihood.noise_variance)
    noise = noise if known.size is None else noise / known.size
    return added_offset(mean, known.offset), namespace(mean).sqrt(variance + noise)


def target_distribution(
    result: FitResult,
    X: Array,
    known: Known,
    dtype: str = "float64",
    *,
    epistemic: bool = False,
) -> RegressionDistribution:
    """Return the distribution of a new y or, if `epistemic`, of its expected value."""

    def distribution(piece: _Piece, dtype: str) -> RegressionDistribution:
        likelihood = piece.member.component.likelihood
        dependent = likelihood.noise_dof and piece.member.outputs.noise_dependent_variance(X)
        return distribution_of_y(
            likelihood,
            piece.mean,
            piece.variance,
            dtype,
            epistemic=epistemic,
            noise_dependent=dependent,
            size=known.size,
        )

    pieces = list(_gaussian_pieces(result, X, known))
    if len(pieces) == 1:
        return distribution(pieces[0], dtype)
    parts = [distribution(piece, "float64") for piece in pieces]
    weights = np.array([piece.weight for piece in pieces])
    return MixedRegressionDistribution(parts, weights, dtype, overlap=result.plug_in is not None)


def weight_distribution(
    result: FitResult, matrix: Array | None, *, first_output_only: bool = False
) -> RegressionDistribution:
    """Return the distribution of each weight of a linear model, centred over any classes.

    With a sparse `matrix`, it is that of the matrix times each output's weights.
    """
    parts, weights = [], []
    kept = slice(matrix.shape[0] if first_output_only and matrix is not None else None)
    for weight, member in zip(result.member_weights, result.members, strict=True):
        part = part_of(result, member, matrix)
        if isinstance(member.component.q, Draws):
            assert isinstance(part, GaussianPart)
            draws = part.centered_draws()[kept]
            means, variances = (moment[:, 0].T for moment in piece_moments(draws[:, None, :]))
            pairs = zip(means, variances, strict=True)
            parts += [RegressionDistribution(mean, variance, 0.0, None) for mean, variance in pairs]
            weights += list(weight * piece_weights(draws.shape[1]))
            continue
        dof = member.component.likelihood.noise_dof
        variance = part.centered_variance()[kept]
        if dof is not None:
            assert isinstance(part, GaussianPart)
            dependent = part.uncertainty.noise_dependent.variances_after(part.units)
            dof = student_dof(dof, variance, dependent)
        parts.append(RegressionDistribution(part.mean[kept], variance, 0.0, dof))
        weights.append(weight)
    return MixedRegressionDistribution(parts, np.array(weights)) if len(parts) > 1 else parts[0]


def _sample_members(
    result: FitResult,
    draw: Callable[[Member, int], Array],
    n_samples: int,
    rng: np.random.Generator,
) -> Array:
    """Return draws along the last axis, each from one member, which is chosen by its weight."""
    if not result.is_mixture:
        return draw(result.members[0], n_samples)
    chosen = rng.choice(len(result.members), size=n_samples, p=result.member_weights)
    columns = {index: np.flatnonzero(chosen == index) for index in np.unique(chosen)}
    draws = [draw(result.members[index], positions.size) for index, positions in columns.items()]
    device = device_of(draws[0])
    order = np.argsort(np.concatenate(list(columns.values())))
    return device.xp.take(device.xp.concat(draws, axis=-1), device.move(order), axis=-1)


def sample_outputs(
    member: Member,
    X: Array,
    known: Known,
    noise_ratios: Array,
    rng: np.random.Generator,
    new_rows: Sequence[NewRows] | None,
) -> Array:
    """Return draws (n, outputs, draws) of one member's outputs, with one for each noise ratio."""
    if isinstance(member.outputs, LinearOutputs):
        outputs = member.outputs.sample(X, noise_ratios, rng, new_rows)
    else:
        outputs = member.outputs.sample(X, noise_ratios, rng)
    return added_offset(outputs, known.offset)


def sample_targets(
    result: FitResult,
    X: Array,
    known: Known,
    n_samples: int,
    rng: np.random.Generator,
    noise_rng: np.random.Generator | None,
    new_rows: Sequence[NewRows] | None = None,
) -> Array:
    """Return draws of y, of shape (n, draws), or without `noise_rng` of its expected value.

    `rng` draws what all rows share, which is the weights and the noise variance.
    """

    def draw(member: Member, count: int) -> Array:
        likelihood = sized(member.component.likelihood, known.size)
        noise_ratios = noise_variance_ratios(likelihood.noise_dof, count, rng)
        outputs = sample_outputs(member, X, known, noise_ratios, rng, new_rows)
        if noise_rng is None:
            return draws_of_y(likelihood, outputs, None)
        return draws_given(likelihood, outputs, noise_ratios, noise_rng)

    return _sample_members(result, draw, n_samples, rng)


def sample_cdfs(
    result: FitResult,
    X: Array,
    known: Known,
    values: Array,
    n_samples: int,
    rng: np.random.Generator,
    new_rows: Sequence[NewRows] | None,
) -> Array:
    """Return draws (n, values, draws) of the probability that a new y is at most each value."""

    def draw(member: Member, count: int) -> Array:
        likelihood = sized(member.component.likelihood, to_host(known.size))
        noise_ratios = noise_variance_ratios(likelihood.noise_dof, count, rng)
        outputs = sample_outputs(member, X, known, noise_ratios, rng, new_rows)
        given = distribution_given(likelihood, to_host(outputs), noise_ratios)
        return like(
            np.stack([given.cdf(each).reshape(-1, count) for each in values], axis=1), outputs
        )

    return _sample_members(result.over_values, draw, n_samples, rng)


def sample_probabilities(
    result: FitResult,
    X: Array,
    n_samples: int,
    rng: np.random.Generator,
    new_rows: Sequence[NewRows] | None = None,
) -> Array:
    """Return draws of a classifier's probabilities, of shape (n, K, draws)."""

    def draw(member: Member, count: int) -> Array:
        outputs = sample_outputs(member, X, NOTHING_KNOWN, np.ones(count), rng, new_rows)
        return member.component.likelihood.class_probabilities(outputs)

    return _sample_members(result.over_values, draw, n_samples, rng)


def _is_sampled(result: FitResult) -> bool:
    """Return whether the outputs are represented by draws, and not by a mean and a variance."""
    return isinstance(result.members[0].outputs, SampledOutputs | DrawnOutputs)


def mean_output_decides(result: FitResult) -> bool:
    """Return whether the sign of the mean output tells the more likely of two classes."""
    is_gaussian = not (result.is_mixture or _is_sampled(result))
    return result.n_classes == 2 and (is_gaussian or result.traits.link == "margin")


def class_link(result: FitResult) -> Callable[..., Probabilities]:
    """Return the function that turns the arrays of `map_logits` into class probabilities."""
    if (result := result.over_values).stacked_outputs is not None:
        return partial(StackedProbabilities, result.likelihood.probabilities, result.member_weights)

    def link_of(member: Member) -> Callable[..., Probabilities]:
        if isinstance(member.outputs, DrawnOutputs):
            return partial(DrawnProbabilities, member.outputs, member.component.likelihood)
        return SoftmaxDraws if _is_sampled(result) else member.component.likelihood.probabilities

    links = list(map(link_of, result.members))
    if not result.is_mixture:
        return links[0]
    return partial(MixedProbabilities.from_logits, links, result.member_weights)


def map_logits(result: FitResult, X: Array, function: Summaries = unchanged) -> list[Array]:
    """Apply `function` to the arrays that describe the logits, a block of rows at a time.

    These arrays are the mean and variance of the outputs, a network's draws of the logits, or the
    rows themselves for a linear model's draws. For a mixture, the arrays of all members follow one
    another, or are their `stacked_outputs`. The result of `class_link` takes them as arguments.
    """

    def of_member(member: Member, rows: Array, function: Summaries) -> list[Array]:
        if isinstance(member.outputs, DrawnOutputs):
            return member.outputs.map_design_rows(rows, function)
        if not isinstance(member.outputs, SampledOutputs):
            return member.outputs.map_moments(rows, function)
        to_logits = member.component.likelihood.to_logits
        return member.outputs.map_draws(rows, lambda outputs: function(to_logits(outputs)))

    if not (result := result.over_values).is_mixture:
        return of_member(result.members[0], X, function)
    if result.stacked_outputs is not None:
        return result.stacked_outputs.map_moments(X, function)
    device = device_of(X)
    n_outputs = len(result.members) * result.model.sizes[-1]
    blocks = row_blocks(X.shape[0], 8 * _VALUES_PER_OUTPUT * n_outputs, device, _MIN_BLOCK_ROWS)
    pieces = []
    for rows in blocks:
        by_member = (of_member(member, X[rows, :], unchanged) for member in result.members)
        pieces.append(function(*chain.from_iterable(by_member)))
    return [device.xp.concat(column, axis=0) for column in zip(*pieces, strict=True)]
