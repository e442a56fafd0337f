"""Every solver as a case of the one rule. Nothing below this table knows a solver's name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sklearn.base import BaseEstimator

from sklearn_blr.families import Gaussian
from sklearn_blr.families.stochastic import Bernoulli, FixedCovariance, MeanField, SpikeAndSlab
from sklearn_blr.solvers import parameters as p
from sklearn_blr.solvers.minibatch.transforms import (
    AveragedGradient,
    Clipped,
    Curvature,
    NaturalMomentum,
    SeparateRates,
    SquareRoot,
    UpdateTransform,
    keep_positive,
    squared_gradient,
    squared_row_gradients,
    squared_total_gradient,
    stein,
)


class Expectation(Enum):
    EXACT = auto()  # or by quadrature
    LINEARIZED = auto()  # exact for the network's tangent at the mean
    AT_MEAN = auto()  # the delta method
    SAMPLED = auto()


class Exact(Enum):
    """A curvature that a pass over the rows computes, and so needs no estimate."""

    HESSIAN = auto()
    GAUSS_NEWTON = auto()


class Online(Enum):
    """What each row adds to the precision, for a solver that takes them one by one, in order."""

    RATE = auto()
    OUTER_PRODUCT = auto()


@dataclass(frozen=True)
class SolverSpec:
    """One row. `transforms` is given the solver's parameters, and they apply in its order."""

    name: str
    parameters: type[BaseEstimator]
    family: type
    expectation: Expectation
    curvature: Exact | Online | Curvature | None
    transforms: Callable[[Any], tuple[UpdateTransform, ...]] = lambda s: ()
    rate: float | None = 1.0  # of learning_rate="auto"; None finds it from the curvature

    @property
    def at_mean(self) -> bool:
        return self.expectation is Expectation.AT_MEAN

    @property
    def is_stochastic(self) -> bool:
        return not isinstance(self.curvature, Exact)

    @property
    def is_online(self) -> bool:
        return isinstance(self.curvature, Online)

    @property
    def has_posterior(self) -> bool:
        return not (self.is_stochastic and self.at_mean)


EXACT, LINEARIZED, AT_MEAN, SAMPLED = Expectation

# fmt: off
SOLVER_SPECS = {spec.name: spec for spec in (
    SolverSpec("von", p.VON, Gaussian, EXACT, Exact.HESSIAN),
    SolverSpec("newton", p.Newton, Gaussian, AT_MEAN, Exact.HESSIAN),
    SolverSpec("gauss_newton", p.GaussNewton, Gaussian, LINEARIZED, Exact.GAUSS_NEWTON),
    SolverSpec("sgd", p.SGD, FixedCovariance, AT_MEAN, None, lambda s: (
        NaturalMomentum(s.momentum),
    ), rate=None),
    SolverSpec("rmsprop", p.RMSprop, MeanField, AT_MEAN, squared_total_gradient, lambda s: (
        SeparateRates(1 - s.curvature_decay),
        SquareRoot(s.epsilon, debias=False),
    ), rate=0.01),
    SolverSpec("adam", p.Adam, MeanField, AT_MEAN, squared_total_gradient, lambda s: (
        AveragedGradient(s.momentum),
        SeparateRates(1 - s.curvature_decay),
        SquareRoot(s.epsilon, debias=True),
    ), rate=0.01),
    SolverSpec("vogn", p.VOGN, MeanField, SAMPLED, squared_row_gradients, lambda s: (
        Clipped(s.max_step),
        SeparateRates(1 - s.curvature_decay),
        *((NaturalMomentum(s.momentum), keep_positive) if s.momentum else ()),
    ), rate=0.03),
    SolverSpec("vadam", p.Vadam, MeanField, SAMPLED, squared_gradient, lambda s: (
        AveragedGradient(s.momentum),
        SeparateRates(1 - s.curvature_decay),
        SquareRoot(None, debias=True),
    ), rate=0.01),
    SolverSpec("ivon", p.IVON, MeanField, SAMPLED, stein, lambda s: (
        AveragedGradient(s.momentum, with_prior=False),
        Clipped(s.max_step),
        SeparateRates(1 - s.curvature_decay),
        keep_positive,
    ), rate=0.1),
    SolverSpec("dropout", p.Dropout, SpikeAndSlab, SAMPLED, squared_row_gradients, lambda s: (
        Clipped(s.max_step),
        SeparateRates(1 - s.curvature_decay),
    ), rate=0.03),
    SolverSpec("bayesbinn", p.BayesBiNN, Bernoulli, SAMPLED, None, rate=0.003),
    SolverSpec("ogd", p.OGD, FixedCovariance, AT_MEAN, Online.RATE, rate=None),
    SolverSpec("ons", p.ONS, Gaussian, AT_MEAN, Online.OUTER_PRODUCT, rate=None),
)}
# fmt: on
