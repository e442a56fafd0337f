"""What the likelihoods that wrap another one share: its hyperparameters, and its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from sklearn.base import clone

from sklearn_blr.backend import checks
from sklearn_blr.likelihoods.base import QUADRATURE_SLACK, ObservationModel
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.registry import BUILT_IN
from sklearn_blr.likelihoods.traits import FitContext
from sklearn_blr.priors.hyperparameters import Hyperparameter


@dataclass(frozen=True)
class WrappedModel(ObservationModel):
    """A model whose hyperparameters are those of its `inner` one."""

    inner: ObservationModel = field(kw_only=True)
    slack: ClassVar[float] = QUADRATURE_SLACK

    def configured(self, context: FitContext) -> ObservationModel:
        return replace(self.in_units_of(context), inner=self.inner.configured(context))

    def declared(self) -> tuple[Hyperparameter, ...]:
        return replace(self.inner, least_noise=self.least_noise).declared()

    def with_values(self, values: Mapping[str, float]) -> Self:
        return replace(self, inner=self.inner.with_values(values))


class Wrapper(Likelihood):
    """A public likelihood whose one parameter is another likelihood, or that one's name."""

    _name: ClassVar[str]  # as it is saved
    _accepted: ClassVar[tuple[str, ...]]  # the names of the likelihoods that it can wrap

    def __init__(self, likelihood: Any) -> None:
        self.likelihood = likelihood

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. A likelihood given by name takes nested ones too."""
        if any(key.startswith("likelihood__") for key in params):
            params["likelihood"] = self._inner(params.get("likelihood", self.likelihood))
        return super().set_params(**params)

    def _inner(self, value: Any) -> Likelihood:
        classes = {name: BUILT_IN[name] for name in self._accepted}
        return checks.component("likelihood", value, classes, f"{type(self).__name__}'s likelihood")

    def _around(self, inner: ObservationModel) -> ObservationModel:
        raise NotImplementedError

    def _observation_model(self) -> ObservationModel:
        return self._around(self._inner(self.likelihood)._observation_model())

    def _with_values(self, values: Mapping[str, Any]) -> Self:
        fitted = clone(self)
        fitted.likelihood = self._inner(self.likelihood)._with_values(values)
        return fitted
