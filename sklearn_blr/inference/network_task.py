"""What the two ways of fitting a `Network` share: how they start, and what they hand back."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sklearn_blr.backend import Array, Device
from sklearn_blr.families.covariance import Covariance, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.inference.layers import Layering, layering_for, typical_sizes
from sklearn_blr.inference.plan import network_for
from sklearn_blr.inference.solution import Task
from sklearn_blr.inference.warm_start import warm_mean
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.models.network.model import Perceptron
from sklearn_blr.priors.gaussian import GroupedPrior
from sklearn_blr.result import BernoulliWeights

# A start that calls all of y noise would shrink the weights before they explain any of it.
_FIRST_NOISE_SHARE = 0.1


@dataclass(frozen=True)
class NetworkTask(Task):
    @cached_property
    def network(self) -> Network:
        n_features = self.problem.scaling.columns.mean.size
        return network_for(self.settings, n_features, self.problem.n_classes)

    @cached_property
    def model(self) -> Perceptron:
        loss = self.problem.likelihood
        if loss.learnt is not None and self._starts_hopeful:
            loss = loss.moved_to(loss.learnt.with_noise_times(_FIRST_NOISE_SHARE))
        design = self.problem.scaling.design.to(self.problem.rows.device)
        return Perceptron(design, self.network, loss)

    @cached_property
    def layering(self) -> Layering:
        return layering_for(self.problem, self.settings, self.network)

    @cached_property
    def sizes(self) -> Array:
        return typical_sizes(self.problem, self.network)

    def first_prior(self, device: Device) -> GroupedPrior:
        strengths = {} if self.previous is None else self.previous.prior_strengths
        return self.layering.prior(device, strengths)

    @property
    def _starts_hopeful(self) -> bool:
        return self.previous is None and not self.network.is_linear

    @property
    def first_noise(self) -> float:
        hopeful = self.problem.noise.hyperprior and self._starts_hopeful
        return self.first_strengths.noise / (_FIRST_NOISE_SHARE if hopeful else 1.0)

    def first_weights(self) -> Array:
        """On the host. Hidden units start at random, or they would all learn the same."""
        if self.previous is not None:
            return warm_mean(self.previous, self.problem, self.network.sizes[-1])
        weights = np.zeros(self.network.n_weights)
        if not self.network.is_linear:
            weights = self.sizes * self.settings.rng.standard_normal(self.sizes.size)
        weights[-1] += self.problem.first_output
        return weights


@dataclass(frozen=True)
class NetworkSolution:
    """On the host, but for `prior`. The fields are those of `Fitted`."""

    loss: ObservationModel
    family: str
    mean: Array
    covariance: Covariance
    switches: BernoulliWeights | None
    data_site: DataSite | None
    prior: GroupedPrior
    noise: float
    noise_dof: float | None
    free_energy: float | None
    loss_curve: list[float]
    converged: bool
    change: float
    n_rejected: int
    score_variance: SymmetricMatrix | None = None
