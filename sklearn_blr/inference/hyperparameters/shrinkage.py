"""Priors that are learnt feature by feature, or group by group.

Each keeps one Gaussian site for every weight, and updates them from q's marginals. That costs no
more than reading those, and happens on the host. Arrays are ``(outputs, features)``: a feature's
weights share their precision.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from sklearn_blr.backend import HOST, Array
from sklearn_blr.backend.blocks import map_blocks, row_blocks
from sklearn_blr.backend.special import softmax
from sklearn_blr.inference.hyperparameters.mackay import effective_parameters
from sklearn_blr.priors.hyperpriors import GammaPrior

_VAGUENESS = 1e-6
_LEAST_LOGIT_PRECISION = 1e-3  # It keeps the weights of separable classes finite.
# The logs of a horseshoe's local scale, and their half-Cauchy prior.
_LOG_SCALES = np.linspace(-8, 16, 97)
_LOG_PRIOR = -np.log(np.cosh(_LOG_SCALES))
_MAX_STRIDE, _SLOWING, _LEAST_PACE = 0.3, 0.7, 0.08  # of the log of the global precision
_LEAST_SITE_SHARE = 0.01  # of the data's precision: a site that widens q would unsettle the rest


@dataclass(frozen=True)
class Sites:
    """Weight j of output k is normal around ``center[k, j]``."""

    precisions: Array
    center: Array
    overall: float  # the horseshoe's global precision
    pace: float = 0.6  # the share of its last update that it took, with that update's sign


class Shrinkage(Protocol):
    def updated(
        self, old: Sites, mean: Array, variance: Array, noise: float
    ) -> tuple[Sites, float]:
        """New sites, and how far they moved in ways that q's mean would not show."""


def _determined(old: Sites, variance: Array) -> Array:
    return effective_parameters(old.precisions, variance).sum(axis=0)


@dataclass(frozen=True)
class ByGroup:
    """MacKay's update. `index` is each feature's group. Without a hyperprior it ends at REML."""

    index: Array
    has_hyperprior: bool

    def updated(
        self, old: Sites, mean: Array, variance: Array, noise: float
    ) -> tuple[Sites, float]:
        counts = np.bincount(self.index, _determined(old, variance))
        energies = np.bincount(self.index, np.sum(mean**2, axis=0) / 2)
        if self.has_hyperprior:
            # The half-Cauchy's optimum, as a factor on the last precision. Solved for outright, it
            # would swing for ever in a group that determines less than one weight.
            spent = 1 + 2 * energies[self.index] * old.precisions
            best = old.precisions * (counts[self.index] + 2 / (1 + old.precisions)) / spent
        else:
            vague = GammaPrior(_VAGUENESS, _VAGUENESS / noise)
            best = np.array(list(map(vague.best, energies + 1e-100, counts)))[self.index]
        errors = np.abs(np.log(best / old.precisions)) * np.sqrt(counts / 2)[self.index]
        return replace(old, precisions=best, center=0 * mean), 10 * float(errors.max())


@dataclass(frozen=True)
class ByFeature:
    """Automatic relevance determination: MacKay's update, with each feature as a group."""

    has_identity_link: bool

    def updated(
        self, old: Sites, mean: Array, variance: Array, noise: float
    ) -> tuple[Sites, float]:
        counts, energies = _determined(old, variance), np.sum(mean**2, axis=0) / 2
        best = GammaPrior(_VAGUENESS, _VAGUENESS / noise).best(energies, counts)
        best = np.maximum(best, 0.0 if self.has_identity_link else _LEAST_LOGIT_PRECISION)
        change = float(np.max(np.abs(np.log(best / old.precisions)) * counts))
        return replace(old, precisions=best, center=0 * mean), change


@dataclass(frozen=True)
class ByMoments:
    """The horseshoe, by expectation propagation: sites are damped, but match moments.

    The rule's own mean-field update would interpolate the rows when they are fewer than the
    features. The global scale is half-Cauchy on the scale of the noise.
    """

    learns_overall: bool

    def updated(
        self, old: Sites, mean: Array, variance: Array, noise: float
    ) -> tuple[Sites, float]:
        pull = old.precisions * old.center
        data = np.maximum(1 / variance - old.precisions, 1e-12 * old.precisions)
        data_pull = mean / variance - pull
        tilted_mean, tilted_variance, energy, count = map_blocks(
            lambda some: _tilted(data[:, some].T, data_pull[:, some].T, 1 / old.overall),
            row_blocks(mean.shape[1], 64 * _LOG_SCALES.size * mean.shape[0], HOST),
            HOST,
        )
        wanted = np.maximum(1 / tilted_variance.T - data, _LEAST_SITE_SHARE * data).mean(axis=0)
        precisions = (old.precisions + wanted) / 2
        pull = (pull + tilted_mean.T * (wanted + data) - data_pull) / 2
        growth = (count.sum() + 2 / (1 + old.overall / noise)) / (1 + energy.sum())
        wanted = math.log(growth) if self.learns_overall else 0.0
        # The sites lag behind the global scale. With few rows it would swing wider and wider.
        pace = max(abs(old.pace) * (_SLOWING if wanted * old.pace < 0 else 1.0), _LEAST_PACE)
        overall = old.overall * math.exp(pace * float(np.clip(wanted, -_MAX_STRIDE, _MAX_STRIDE)))
        sites = Sites(precisions, pull / precisions, overall, math.copysign(pace, wanted))
        return sites, abs(wanted)


def _tilted(data: Array, pull: Array, overall_variance: float) -> tuple[Array, ...]:
    """Under the true prior and the data's part of q, ``(features, outputs)``.

    Each weight's mean and variance, then each feature's energy and count as in MacKay's update.
    """
    data, pull = data[..., None], pull[..., None]
    prior_variance = overall_variance * np.exp(2 * _LOG_SCALES)
    ratio = 1 + data * prior_variance
    means = pull * prior_variance / ratio
    evidence = np.sum(pull * means - np.log(ratio), axis=1, keepdims=True) / 2
    shares = softmax(_LOG_PRIOR + evidence, axis=2)
    mean = np.vecdot(shares, means)
    variance = np.vecdot(shares, prior_variance / ratio + (means - mean[..., None]) ** 2)
    energy, count = np.vecdot(shares, pull * means / ratio), np.vecdot(shares, 1 - 1 / ratio)
    return mean, variance, energy.sum(axis=1), count.sum(axis=1)
