"""Fit a mixture of Gaussians to a model's posterior, a function's minima or a density."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.optimize import OptimizeResult
from sklearn.base import clone
from sklearn.utils import Tags, get_tags

from sklearn_blr.backend import Array, resolve_device
from sklearn_blr.backend.random import Seed
from sklearn_blr.estimators import state
from sklearn_blr.estimators.attributes import posterior_attributes
from sklearn_blr.estimators.classifier import BLRClassifier
from sklearn_blr.estimators.mixture_predictions import MixturePredictions, current_estimator
from sklearn_blr.estimators.regressor import BLRRegressor
from sklearn_blr.estimators.state.schema import FROM_COMPONENTS
from sklearn_blr.estimators.validation.parameters import read_options
from sklearn_blr.inference.mixture.fit import MAX_COMPONENTS, fit_mixture
from sklearn_blr.mixture import Mixture
from sklearn_blr.search import request
from sklearn_blr.search.approximate import approximate, default_budget
from sklearn_blr.search.function import Function
from sklearn_blr.search.minimize import describe, minimize
from sklearn_blr.search.multistart import EVALUATIONS_PER_DIMENSION
from sklearn_blr.solvers.progress import progress_bar


class BLRMixtureOptimizer(MixturePredictions):
    """Find the modes of a posterior or a function, and describe them by a mixture of Gaussians.

    `fit` learns a mixture posterior over the weights of `estimator`. `minimize` and `approximate`
    take a function instead. They search for its modes with conventional optimisers, and then fit
    the mixture by the Bayesian learning rule. They need no `fit`, and do not change this object.

    In `fit`, `learning_rate` and the parameters after it replace those of `estimator`, unless they
    are at their defaults.

    Parameters
    ----------
    estimator : BLRClassifier, BLRRegressor or None, default=None
        The model for `fit`. None means ``BLRClassifier()``. The task is never guessed from y.
    n_components : "auto" or int, default="auto"
        The number of components in `fit`, and their maximum number in `minimize` and `approximate`.
        In `fit`, "auto" is 4 for a linear model (1 if one Gaussian is exact) and 5 for a network
        (8 with `learn_weights`).
    learn_weights : "auto" or bool, default="auto"
        Whether to learn the mixture's weights. False keeps them equal. "auto" learns them, with two
        exceptions. Networks get equal weights. If a Student-t regression finds several lines, each
        line's weight is its share of the rows.
    learning_rate : "auto" or float, default="auto"
        The rate of the rule's steps. Outside `fit`, a rate above 1 counts as 1.
    temperature : "auto" or float, default="auto"
        The number by which the loss is divided. "auto" is the estimator's temperature in `fit`, and
        1 in `approximate`. In `minimize`, it is 1% of the difference between the function's lowest
        value and a typical one.
    max_iter : "auto" or int, default="auto"
        The most steps of the rule. In `minimize`, the most rounds of the search.
    tol : "auto" or float, default="auto"
        The tolerance for stopping. In `fit`, it bounds the length of a step, in posterior standard
        deviations. In `approximate`, it bounds the standard deviation of the error in the log
        density. `minimize` describes its own use of `tol`.
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None
        Where to fit, or to evaluate a function. None means the device of X, `x0` or `bounds`.
    random_state : int, RandomState, Generator or None, default=None
        The seed for starting points and random draws.
    verbose : bool, default=False
        Show progress bars.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
        The weight of each component.
    estimators_ : list of estimators
        One fitted estimator for each component.
    posterior_ : Posterior
        The posterior of the whole mixture.
    coef_, coef_std_, intercept_, intercept_std_
        The means and standard deviations of a linear model's weights, under the whole mixture.
    elbo_ : float or None
        The mixture's evidence lower bound. It is None for several networks with fixed weights.
    n_iter_ : int
        The number of steps on the whole mixture. For networks, the most steps that any one took.
    converged_ : bool
        Whether all components met `tol`.
    classes_, coef_names_, n_features_in_, feature_names_in_
        These have the same meaning as in the estimator.

    Examples
    --------
    >>> from sklearn_blr import BLRMixtureOptimizer
    >>> optimizer = BLRMixtureOptimizer(random_state=0)
    >>> result = optimizer.minimize(lambda x: (x[0] ** 2 - 1) ** 2, bounds=[(-3, 3)])
    >>> sorted(result.xl[:, 0].round(3).tolist())
    [-1.0, 1.0]
    """

    # Pickles record this path, which outlives any move of the file.
    __module__ = "sklearn_blr"

    def __init__(
        self,
        estimator: BLRClassifier | BLRRegressor | None = None,
        *,
        n_components: int | str = "auto",
        learn_weights: bool | str = "auto",
        learning_rate: float | str = "auto",
        temperature: float | str = "auto",
        max_iter: int | str = "auto",
        tol: float | str = "auto",
        device: str | None = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.n_components = n_components
        self.learn_weights = learn_weights
        self.learning_rate = learning_rate
        self.temperature = temperature
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. The default estimator takes nested ones too."""
        is_nested = any(key.startswith("estimator__") for key in params)
        if is_nested and params.get("estimator", self.estimator) is None:
            params["estimator"] = BLRClassifier()
        return super().set_params(**params)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the mixture posterior. If this fails, the optimizer is left as it was.

        The arguments are those of the estimator's `fit`.
        """
        options = read_options(self)
        if (options.n_components or 0) > MAX_COMPONENTS:
            raise ValueError(
                f"n_components is limited to {MAX_COMPONENTS} in fit; got {options.n_components}."
            )
        template = self._template(options)
        with (
            np.errstate(all="ignore"),
            template._preparing(X, y, sample_weight, keeps_full=True) as prepared,
        ):
            result = fit_mixture(prepared.problem, options.n_components, options.learn_weights)
            estimators = [copy(template) for _ in result.components]
            for estimator, component in zip(estimators, result.components, strict=True):
                estimator._set_new_result(result.with_only(component), prepared)
        self._set_fitted_attributes(estimators, result.weights)
        self.elbo_, self.converged_ = result.diagnostics.elbo, result.diagnostics.converged
        self.n_iter_ = result.diagnostics.loss_curve.size
        return self

    def _template(self, options: request.Options) -> BLRClassifier | BLRRegressor:
        """Return an unfitted estimator, with this object's settings in place of its own."""
        estimator = BLRClassifier() if self.estimator is None else self.estimator
        if not isinstance(estimator, BLRClassifier | BLRRegressor):
            raise ValueError(
                f"estimator must be a BLRClassifier or a BLRRegressor; got {estimator!r:.60}. "
                "Put any other steps before the optimizer, in a Pipeline."
            )
        overrides = {
            "learning_rate": options.learning_rate,
            "temperature": options.temperature,
            "max_iter": options.max_iter,
            "tol": options.tol,
            "device": self.device,
            "random_state": self.random_state,
            "verbose": self.verbose or None,
        }
        given = {name: value for name, value in overrides.items() if value is not None}
        return clone(estimator).set_params(**given)

    def _set_fitted_attributes(self, estimators: list[Any], weights: Array) -> None:
        """Set the attributes of a mixture, given a fitted estimator for each component."""
        model = copy(estimators[0])
        if len(estimators) > 1:
            components = tuple(each._result.mode for each in estimators)
            mixture = replace(model._result, components=components, weights=weights)
            vars(model).update(posterior_attributes(mixture, model._dtype, model._encoding))
        kept = {name: value for name, value in vars(self).items() if name not in FROM_COMPONENTS}
        derived = {name: value for name, value in vars(model).items() if name in FROM_COMPONENTS}
        self.__dict__ = kept | derived
        self._model = model
        self.estimators_ = estimators
        self.weights_ = weights

    def minimize(
        self,
        fun: Callable[..., Any],
        x0: Any = None,
        args: Any = (),
        *,
        jac: Any = None,
        hess: Any = None,
        hessp: Any = None,
        bounds: Any = None,
        constraints: Any = (),
        tol: float | None = None,
        vectorized: bool = False,
        maxfev: int | None = None,
        maxiter: int | None = None,
        callback: Callable[..., Any] | None = None,
        disp: bool = False,
        **unknown_options: Any,
    ) -> OptimizeResult:
        """Search for every good minimum of `fun`, and estimate each one's width and mass.

        A minimum is good if it is closer to the lowest value than to a typical value. This method
        can also be passed as `method` to `scipy.optimize.minimize`.

        Parameters
        ----------
        fun : callable
            The function, called as ``fun(x, *args)``. NaN and infinity mark forbidden points.
        x0 : array of shape (d,), default=None
            A starting point. Along axes without bounds, the search looks around it at many scales.
        args : tuple, default=()
            Further arguments for `fun` and its derivatives.
        jac, hess, hessp : callable, default=None
            The gradient, Hessian and Hessian-vector product, as in SciPy. With ``jac=True``, `fun`
            returns ``(value, gradient)``. `hess` and `hessp` take one point, even if `vectorized`.
        bounds : sequence of (low, high), or scipy.optimize.Bounds, default=None
            No point outside the bounds is evaluated. If any bound is None or infinite, `x0` is
            required. Equal bounds fix a variable.
        constraints : tuple, default=()
            Constraints are not supported, so this must be empty.
        tol : float, default=None
            Smaller differences in `fun` than this are ignored. The unit is the difference between
            the lowest value and a typical one. None takes the optimizer's `tol`, where "auto"
            refines each minimum to machine precision.
        vectorized : bool, default=False
            If True, `fun` maps points ``(n, d)`` to values ``(n,)``, and `jac` to ``(n, d)``.
        maxfev : int, default=None
            The most points to evaluate. None is 10,000 for each variable. A value with its gradient
            counts once.
        maxiter : int, default=None
            The most rounds of the search. None takes the optimizer's `max_iter`.
        callback : callable, default=None
            A function to call after each round, as in SciPy. It may raise StopIteration to end the
            search. If its parameter is `intermediate_result`, that result also has `xl` and `funl`.
        disp : bool, default=False
            Print a summary of the result.
        **unknown_options
            Other options are ignored with an `OptimizeWarning`, as in SciPy's own methods.

        Returns
        -------
        scipy.optimize.OptimizeResult
            `x` and `fun` are the best minimum and its value. `xl` and `funl` list all good minima,
            best first. `mixture` is a `Mixture` with one component for each, in the same order.
            The result also has `nfev`, `njev`, `nhev`, `nit` (the rounds), `success` and `message`.
        """
        request.warn_of_unknown(unknown_options)
        options = read_options(self, tol)
        if maxiter is not None:
            options = replace(options, max_iter=request.read_count("maxiter", maxiter))
        request.refuse_constraints(constraints)
        callables = request.read_callables("fun", fun, args, jac, hess, hessp, vectorized)
        domain = request.read_domain(x0, bounds)
        budget = request.read_budget(maxfev, EVALUATIONS_PER_DIMENSION * domain.size)
        device = resolve_device(self.device, bounds if x0 is None else x0)
        result = minimize(Function(callables, domain, device, budget), options, callback)
        if disp:
            print(describe(result))
        return result

    def approximate(
        self,
        log_density: Callable[..., Any],
        x0: Any = None,
        args: Any = (),
        *,
        jac: Any = None,
        bounds: Any = None,
        vectorized: bool = False,
        maxfev: int | None = None,
    ) -> Mixture:
        """Fit a mixture of Gaussians to a density, which need not be normalised.

        The fit minimises KL(mixture, density). The arguments are as in `minimize`, and `jac` is the
        gradient of `log_density`. The default `maxfev` exceeds that of `minimize` by at least
        150,000. With ``n_components=1`` and an `x0`, there is no search: the fit starts at `x0`.

        Returns
        -------
        Mixture
            The fitted mixture, with its heaviest component first.
        """
        options = read_options(self)
        callables = request.read_callables(
            "log_density", log_density, args, jac, None, None, vectorized
        )
        domain = request.read_domain(x0, bounds)
        default = default_budget(domain.size, gradients=bool(callables.jac))
        budget = request.read_budget(maxfev, default)
        device = resolve_device(self.device, bounds if x0 is None else x0)
        function = Function(replace(callables, sign=-1.0), domain, device, budget)
        with progress_bar(options.verbose, "Approximating", "step", options.max_iter) as report:
            return approximate(function, options, report)

    def __sklearn_tags__(self) -> Tags:
        estimator = current_estimator(self)
        is_ours = isinstance(estimator, BLRClassifier | BLRRegressor)
        tags = get_tags(estimator if is_ours else BLRClassifier())
        tags.target_tags.multi_output = False
        return tags

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        if "estimators_" in vars(self):
            weights = self.weights_
            state.require(weights.shape == (len(self.estimators_),))
            state.require(abs(weights.sum() - 1) < 1e-9)
            self._set_fitted_attributes(self.estimators_, weights)
