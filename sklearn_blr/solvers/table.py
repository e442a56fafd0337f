"""The table of named solvers, with the family, expectation and curvature that each one uses.

The code that runs a solver reads its specification here, and never its name.
"""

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
    """How a solver approximates the expectation of the loss under q."""

    EXACT = auto()  # in closed form or by quadrature
    LINEARIZED = auto()  # exact for the network linearised at the mean
    AT_MEAN = auto()  # the delta method
    SAMPLED = auto()  # from draws of the weights


class Exact(Enum):
    """A curvature that is computed exactly, by a pass over all rows."""

    HESSIAN = auto()
    GAUSS_NEWTON = auto()


class Online(Enum):
    """How a solver that takes the rows one at a time updates its precision."""

    RATE = auto()  # The precision is one number, the inverse of the learning rate.
    OUTER_PRODUCT = auto()  # Each row adds its gradient's outer product.


@dataclass(frozen=True)
class SolverSpec:
    """The specification of one named solver.

    `parameters` is its public class, and `family` is the class of its q. `transforms` takes an
    object of the public class, and returns the update transforms in the order in which they apply.
    """

    name: str
    parameters: type[BaseEstimator]
    family: type
    expectation: Expectation
    curvature: Exact | Online | Curvature | None
    transforms: Callable[[Any], tuple[UpdateTransform, ...]] = lambda s: ()
    rate: float | None = 1.0  # what learning_rate="auto" means; None derives it from the data

    @property
    def at_mean(self) -> bool:
        return self.expectation is Expectation.AT_MEAN

    @property
    def is_stochastic(self) -> bool:
        """Whether a step sees only a minibatch or one row, and no exact curvature."""
        return not isinstance(self.curvature, Exact)

    @property
    def is_online(self) -> bool:
        return isinstance(self.curvature, Online)

    @property
    def has_posterior(self) -> bool:
        """Whether the solver learns a distribution over the weights, and not only a point."""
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

# The parameter class that each value of an estimator's `solver` stands for.
SOLVERS = {"auto": p.VON} | {name: spec.parameters for name, spec in SOLVER_SPECS.items()}


def spec_of(solver_class: type | None) -> SolverSpec | None:
    """Return the specification of a parameter class or a subclass, or None for anything else."""
    if solver_class is None:
        return None
    matches = (spec for spec in SOLVER_SPECS.values() if issubclass(solver_class, spec.parameters))
    return next(matches, None)
