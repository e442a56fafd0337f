"""The rule with a mixture of Gaussians: over a model's weights, a function's minima, a density."""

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
from sklearn_blr.search.rounds import EVALUATIONS_PER_DIMENSION
from sklearn_blr.solvers.progress import progress_bar


class BLRMixtureOptimizer(MixturePredictions):
    """Every mode, with its width and mass: the Bayesian learning rule on a mixture of Gaussians.

    `fit` learns a mixture posterior over the weights of `estimator`. `minimize` and `approximate`
    take a function instead, need no `fit`, and change nothing on this object.

    In `fit`, the parameters from `learning_rate` on replace the estimator's, unless they are at
    their defaults.

    Parameters
    ----------
    estimator : BLRClassifier, BLRRegressor or None, default=None
        The model for `fit`. None is ``BLRClassifier()``: the task is never guessed from y.
    n_components : "auto" or int, default="auto"
        Exact in `fit`, where "auto" is 4 for a linear model (1 if one Gaussian is exact) and 5 for
        a network (8 with `learn_weights`). Elsewhere it is a maximum.
    learn_weights : "auto" or bool, default="auto"
        False keeps the weights equal. "auto" learns them, except around a network, and gives
        the separate lines of a Student-t regression their shares of the rows.
    learning_rate : "auto" or float, default="auto"
        The rate of the rule's steps. Outside `fit`, a rate above 1 counts as 1.
    temperature : "auto" or float, default="auto"
        Divides the loss. "auto" is the estimator's in `fit`, 1 in `approximate`, and in `minimize`
        a hundredth of the way from the lowest value to a typical one.
    max_iter : "auto" or int, default="auto"
        Steps of the rule, or in `minimize` rounds of the search.
    tol : "auto" or float, default="auto"
        In `fit`, the change in posterior standard deviations at which to stop. In `approximate`,
        the standard deviation of the error in the log density. For `minimize`, see there.
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None
        Where to fit, or to evaluate a function. None is where X, `x0` or `bounds` lives.
    random_state : int, RandomState, Generator or None, default=None
    verbose : bool, default=False
        Show progress bars.

    Attributes
    ----------
    weights_ : ndarray of shape (n_components,)
    estimators_ : list of estimators
        One fitted estimator for each component.
    posterior_ : Posterior
        The whole mixture.
    coef_, coef_std_, intercept_, intercept_std_
        As a linear estimator's, from the whole mixture.
    elbo_ : float or None
        The mixture's. None for several networks with fixed weights.
    n_iter_ : int
        Joint steps, or the most that one network took.
    converged_ : bool
        Whether all components met `tol`.
    classes_, n_features_in_, feature_names_in_
        As the estimator's.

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
        """As in scikit-learn. The default estimator takes nested parameters too."""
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
        with np.errstate(all="ignore"), template._preparing(X, y, sample_weight) as prepared:
            result = fit_mixture(prepared.problem, options.n_components, options.learn_weights)
            estimators = [copy(template) for _ in result.components]
            for estimator, component in zip(estimators, result.components, strict=True):
                estimator._set_new_result(result.with_only(component), prepared)
        self._publish(estimators, result.weights)
        self.elbo_, self.converged_ = result.diagnostics.elbo, result.diagnostics.converged
        self.n_iter_ = result.diagnostics.loss_curve.size
        return self

    def _template(self, options: request.Options) -> BLRClassifier | BLRRegressor:
        """An unfitted estimator, with this object's settings in place of its own."""
        estimator = BLRClassifier() if self.estimator is None else self.estimator
        if not isinstance(estimator, BLRClassifier | BLRRegressor):
            raise ValueError(
                f"estimator must be a BLRClassifier or a BLRRegressor; got {estimator!r:.60}. "
                "Put any other steps before the optimizer, in a Pipeline."
            )
        own = {n: getattr(options, n) for n in ("learning_rate", "temperature", "max_iter", "tol")}
        own.update(device=self.device, random_state=self.random_state, verbose=self.verbose or None)
        return clone(estimator).set_params(**{n: v for n, v in own.items() if v is not None})

    def _publish(self, estimators: list[Any], weights: Array) -> None:
        model = copy(estimators[0])
        if len(estimators) > 1:
            components = tuple(each._result.only for each in estimators)
            model._set_posterior(
                replace(model._result, components=components, weights=weights), model._dtype
            )
        kept = {name: value for name, value in vars(self).items() if name not in FROM_COMPONENTS}
        self.__dict__ = kept | {
            n: value for n, value in vars(model).items() if n in FROM_COMPONENTS
        }
        self._model, self.estimators_, self.weights_ = model, estimators, weights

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
        """Find every good minimum of `fun`. It also serves as `method` in SciPy's `minimize`.

        Parameters
        ----------
        fun : callable
            ``fun(x, *args)``. NaN and infinity mark points that are not allowed.
        x0 : array of shape (d,), default=None
            A start. The search looks around it, at many scales, wherever bounds are missing.
        args : tuple, default=()
        jac, hess, hessp : callable, default=None
            As in SciPy. With ``jac=True``, `fun` returns ``(value, gradient)``. `hess` and `hessp`
            take one point, even if `vectorized`.
        bounds : sequence of (low, high), or scipy.optimize.Bounds, default=None
            Nothing is evaluated outside them. Give `x0` too if any is None or infinite. Equal
            bounds fix a variable.
        constraints : tuple, default=()
            Not supported: it must be empty.
        tol : float, default=None
            Differences in `fun` below this share of the way from the lowest value to a typical one
            are ignored. None takes the optimizer's `tol`, whose "auto" polishes to the last digits.
        vectorized : bool, default=False
            `fun` maps ``(n, d)`` to ``(n,)``, and `jac` to ``(n, d)``.
        maxfev : int, default=None
            The most points to evaluate. None is 10,000 for each variable. A value with its gradient
            counts once.
        maxiter : int, default=None
            The most rounds of the search. None takes the optimizer's `max_iter`.
        callback : callable, default=None
            Called after each round, as in SciPy. It may raise StopIteration. One that takes
            `intermediate_result` also finds `xl` and `funl` there.
        disp : bool, default=False
            Print a summary of the result.
        **unknown_options
            Ignored with an `OptimizeWarning`, as SciPy's own methods do.

        Returns
        -------
        scipy.optimize.OptimizeResult
            `x` and `fun` are the best minimum, `xl` and `funl` all the good ones, best first, and
            `mixture` their widths and masses, in that order. Also `nfev`, `njev`, `nhev`, `nit`
            (the rounds), `success` and `message`.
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
        """The mixture of Gaussians closest to a density, which need not be normalised.

        The arguments are as in `minimize`, and `jac` is the gradient of `log_density`. The default
        `maxfev` is at least 150,000 more. With ``n_components=1`` the fit starts at `x0`.

        Returns
        -------
        Mixture
        """
        options = read_options(self)
        callables = request.read_callables(
            "log_density", log_density, args, jac, None, None, vectorized
        )
        domain = request.read_domain(x0, bounds)
        usual = default_budget(domain.size, gradients=bool(callables.jac))
        budget = request.read_budget(maxfev, usual)
        device = resolve_device(self.device, bounds if x0 is None else x0)
        function = Function(replace(callables, sign=-1.0), domain, device, budget)
        with progress_bar(options.verbose, "Approximating", "step", options.max_iter) as report:
            return approximate(function, options, report)

    def __sklearn_tags__(self) -> Tags:
        estimator = current_estimator(self)
        is_ours = isinstance(estimator, BLRClassifier | BLRRegressor)
        return get_tags(estimator if is_ours else BLRClassifier())

    def __getstate__(self) -> dict[str, Any]:
        return state.export_attributes(self)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state.restore_attributes(self, stored)
        if "estimators_" in vars(self):
            weights = self.weights_
            state.require(weights.shape == (len(self.estimators_),))
            state.require(abs(weights.sum() - 1) < 1e-9)
            self._publish(self.estimators_, weights)
