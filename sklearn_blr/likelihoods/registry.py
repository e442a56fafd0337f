"""Find a likelihood by its name, and build the observation model for a user's `likelihood`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import clone

from sklearn_blr.backend import checks
from sklearn_blr.likelihoods.base import ObservationModel
from sklearn_blr.likelihoods.custom import CUSTOM_NAME, CustomModel
from sklearn_blr.likelihoods.public import Likelihood
from sklearn_blr.likelihoods.traits import FitContext, Traits

BUILT_IN = dict[str, type[Likelihood]]()  # by name; the package fills it as it is imported
WRAPPERS = dict[str, Any]()  # These take another likelihood, so a name alone does not give one.


def register_all(namespace: Mapping[str, Any]) -> list[str]:
    """Register the likelihood classes in the package's `namespace`, and return their names."""
    classes: dict[str, Any] = {
        name: value for name, value in namespace.items() if isinstance(value, type)
    }
    for likelihood in classes.values():
        # Pickles record this public module, so they still load if a class moves to another file.
        likelihood.__module__ = namespace["__name__"]
        if hasattr(likelihood, "_name"):
            WRAPPERS[likelihood._name] = likelihood
        elif likelihood is not Likelihood:
            BUILT_IN[likelihood._model().traits.name] = likelihood
    return list(classes)


@cache
def built_in(*, for_classes: bool) -> dict[str, type[Likelihood]]:
    """Return the likelihoods of classifiers or of regressors, by name."""
    return {
        name: likelihood
        for name, likelihood in BUILT_IN.items()
        if likelihood._model().traits.is_for_classes == for_classes
    }


def read_likelihood(value: object, *, for_classes: bool) -> Likelihood:
    """Return a fresh likelihood object from an estimator's `likelihood` parameter."""
    if isinstance(value, Likelihood) and hasattr(value, "loss"):
        return clone(value)
    if isinstance(value, tuple(WRAPPERS.values())) and not for_classes:
        return clone(value)
    if isinstance(value, Likelihood) and not isinstance(
        value, (*BUILT_IN.values(), *WRAPPERS.values())
    ):
        raise ValueError(f"likelihood={value!r} must define the method loss(self, y, f).")
    return checks.component("likelihood", value, built_in(for_classes=for_classes))


def observation_model(likelihood: Likelihood, *, for_classes: bool) -> ObservationModel:
    """Validate the likelihood's parameters, and return its model."""
    if hasattr(likelihood, "loss"):
        return CustomModel.of(likelihood, for_classes=for_classes)
    return likelihood._observation_model()


def traits_of(value: object, *, for_classes: bool) -> Traits | None:
    """Return the traits of a `likelihood` parameter, or None if it is invalid."""
    try:
        likelihood = read_likelihood(value, for_classes=for_classes)
        if hasattr(likelihood, "loss"):
            return CustomModel.of(likelihood, for_classes=for_classes).traits
        if isinstance(likelihood, tuple(WRAPPERS.values())):
            return likelihood._observation_model().traits
    except ValueError:
        return None
    return likelihood._model().traits


def saved_model(name: str, link: str, context: FitContext) -> ObservationModel:
    """Return the model that a saved name and link stand for, before it is given its values."""
    wrapper, _, inner = name.removesuffix(")").partition("(")
    if inner:
        return WRAPPERS[wrapper](inner)._observation_model().configured(context)
    model = CustomModel(link=link) if name == CUSTOM_NAME else BUILT_IN[name]._model()
    return model.configured(context)


def with_learnt_values(likelihood: Likelihood, model: ObservationModel) -> Likelihood:
    """Return a copy of `likelihood`, with the model's values in place of parameters of None."""
    return likelihood._with_values(model.reported_values)


def refuse_other_likelihood(likelihood: Likelihood, fitted: Likelihood) -> None:
    """Raise if `likelihood` contradicts the `fitted` one, which `partial_fit` must keep.

    A parameter of None agrees with any fitted value.
    """
    if type(likelihood) is not type(fitted):
        raise ValueError(f"partial_fit cannot go on from a fit with {fitted!r}. Call fit.")
    values = fitted.get_params()
    for name, given in likelihood.get_params().items():
        # A custom loss may have arbitrary objects as parameters, whose copies can compare unequal.
        is_comparable = isinstance(given, Real | str | list | tuple | np.ndarray)
        if is_comparable and not np.array_equal(given, values[name]):
            raise ValueError(
                f"partial_fit cannot go on with likelihood__{name}={given!r}, as the fit had "
                f"{values[name]!r}. Call fit."
            )
