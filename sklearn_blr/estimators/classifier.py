"""Classification with a posterior."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from sklearn_blr.backend import Array, as_float, checks, device_of, namespace, to_host
from sklearn_blr.backend.random import Seed, generator
from sklearn_blr.data.dask import column_in_memory, is_dask
from sklearn_blr.estimators.base import only_if, requested_quantiles
from sklearn_blr.estimators.lazy import LazyDistribution, LazyRows, lazy_on_dask
from sklearn_blr.estimators.streaming import can_stream
from sklearn_blr.estimators.supervised import SupervisedEstimator
from sklearn_blr.estimators.validation.inputs import check_weights, result_dtype
from sklearn_blr.estimators.validation.labels import (
    check_labels,
    class_ranks,
    declared_order,
    known_labels,
    stream_classes,
    weights_of_classes,
)
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.probabilities import Probabilities
from sklearn_blr.likelihoods.traits import Traits
from sklearn_blr.predictive.classes import ClassDistribution
from sklearn_blr.predictive.predict import (
    class_link,
    map_logits,
    mean_output_decides,
    mean_outputs,
    sample_probabilities,
)

_NO_PROBABILITIES = (
    "This likelihood is a loss on the margin, so it cannot give probabilities. Use "
    "decision_function, or likelihood='logistic' or 'probit'."
)


def _ranks(classes: Array, settings: Settings) -> tuple[int, ...] | None:
    return class_ranks(classes, settings.class_order) if settings.traits.is_ordered else None


def _has_probabilities(classifier: BLRClassifier) -> bool:
    """Return True, or raise the AttributeError that explains why there are no probabilities."""
    if classifier._link == "margin":
        raise AttributeError(_NO_PROBABILITIES)
    return True


class BLRClassifier(ClassifierMixin, SupervisedEstimator):
    """Bayesian classification, linear or by a network, fitted by the Bayesian learning rule.

    Parameters
    ----------
    likelihood : str or an object from `likelihoods`, default="logistic"
        That is softmax for three or more classes. "ordinal" is for ordered classes. For two there
        are also "probit", "hinge" and your own `likelihoods.Likelihood`; the last two give no
        probabilities.
    terms : list of objects from `terms`, default=None
        `Linear`, `Group` and `Smooth` give some columns of a linear model a prior of their own. A
        categorical or text column that no term names is a `Group`, or a 0/1 column if it has two
        levels. The other columns share the `prior`.
    hidden_layer_sizes : int or sequence of int, default=()
        Empty is a linear model; otherwise a multilayer perceptron with these hidden layers.
    activation : "tanh", "relu" or "gelu", default="tanh"
    prior : "gaussian", "ard", "horseshoe" or an object from `priors`, default="gaussian"
        ``priors.Gaussian(groups=...)`` learns a precision for each group of features.
    prior_precision : "auto", float, array of shape (n_features,) or dict, default="auto"
        "auto" learns it from the data. A number, or one for each feature in the columns' order,
        fixes it, and 0 is a flat prior. It is not relative to any noise. With groups or a network,
        a dict like `prior_precision_` fixes each part.
    solver : str or an object from `solvers`, default="auto"
        "auto" is "von" for a linear model, "gauss_newton" for a small network and "ivon" for a
        large one. Also "newton", "sgd", "rmsprop", "adam", "vogn", "vadam", "dropout", "bayesbinn",
        "ogd" and "ons".
    covariance_type : "auto", "full", "block" or "diag", default="auto"
        "block" has one block for each class. "auto" is the cheapest structure that gives
        the right standard deviations, which for a large model may be none of these.
    learning_rate : "auto" or float, default="auto"
        A number runs the plain rule at that rate, or starts a minibatch solver's schedule there.
        For the other solvers, "auto" takes a faster path to the same answer.
    temperature : float, default=1.0
        Divides the loss. 1 is Bayes.
    batch_size : "auto" or int, default="auto"
        "auto" is the full batch, unless the solver is a minibatch one. An integer below the number
        of rows means minibatches.
    max_iter : "auto" or int, default="auto"
        Updates, or epochs with minibatches.
    tol : "auto" or float, default="auto"
        The change, in posterior standard deviations, at which to stop.
    fit_intercept : bool, default=True
        The intercept is uncertain too, and is not shrunk. Without it nothing is centred.
    standardize : bool, default=True
        Put the prior on the weights of scaled columns, so that no answer depends on units. False
        puts it on the raw weights. Results are in your units either way.
    half_life : float or None, default=None
        In `partial_fit`, the number of rows after which old evidence counts half.
    class_weight : dict, "balanced" or None, default=None
        Multiplies the loss of each class's rows, as in scikit-learn. Unlike `sample_weight`, it
        adds no information, so it does not narrow the posterior.
    calibration : "auto" or None, default="auto"
        With "auto", one factor corrects a linear model's predictions if left-out rows show clearly
        that they are too timid or too sure. That needs solver="auto", a learnt prior and a
        temperature of 1. None keeps the plain posterior predictive.
    warm_start : bool, default=False
        Start from the last fit's posterior, which needs the same columns, classes and layers. The
        old rows are not remembered.
    random_state : int, RandomState, Generator or None, default=None
        Draws a network's first weights, minibatches and sampled weights. A full-batch linear fit
        draws nothing. `None` uses NumPy's global state.
    verbose : bool, default=False
        Show a progress bar.
    device : None, "cpu", "cuda", "cuda:N" or "auto", default=None
        Where to fit. `None` is where X lives; "auto" takes a GPU if there is one. A Dask X is
        fitted on CPUs.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
        The labels of the K classes.
    coef_, coef_std_ : ndarray of shape (1, n_features), or (K, n_features) for K > 2
        Posterior means and standard deviations, in the units of X. For K > 2 they describe
        weights that are centred to sum to zero over the classes, as softmax cannot see a shift that
        is common to all. Ordered classes share one row.
    intercept_, intercept_std_ : ndarray of shape (1,), or (K,) for K > 2
    coef_names_ : ndarray of str
        The name of each column of `coef_`. With terms or categories these are not those of X.
    coefs_, intercepts_ : list of ndarray
        In their place for a network: each layer's mean weights, shaped as in scikit-learn's MLPs.
        They lead from raw X to the output. Predictions that average over draws differ from theirs.
    posterior_ : Posterior
        The joint distribution of all weights.
    prior_precision_ : float, ndarray or dict
        In the units of `prior_precision`. Unless that is one number, a network's is a dict with the
        keys "layer_1", "biases_1", "layer_2" and so on. With groups it is a dict by label, and with
        ARD it has a value for each feature or unit.
    calibration_ : float
        The factor on the means and variances of the logits, or 1.0 if nothing was changed. It does
        not apply to `coef_` or `posterior_`.
    likelihood_ : object
        The likelihood with its learnt values.
    solver_, covariance_type_ : str
        The names of what ran. The second is None without a posterior, and "kronecker" for a
        network that solver="auto" fitted by "ivon".
    elbo_ : float or None
        The evidence lower bound at the learnt hyperparameters. It is comparable only at equal
        temperature and with the same unshrunk weights. None for "sgd", "rmsprop", "adam",
        "dropout", "ogd", "ons", the horseshoe, and between a stream's fits; a noisy estimate for
        the other minibatch solvers.
    loss_curve_ : list of float
        The objective after each update or epoch.
    n_iter_, n_rejected_steps_ : int
        The updates or epochs taken, and the trial steps turned down.
    converged_ : bool
        Whether `tol` was met.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Only if X had column names.

    Examples
    --------
    >>> from sklearn_blr import BLRClassifier
    >>> model = BLRClassifier().fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> low, high = model.predict_dist([[1]]).interval(0.9)
    >>> model.predict([[1]]).tolist()
    ['yes']
    """

    # Pickles record this path, which outlives any move of the file.
    __module__ = "sklearn_blr"
    __metadata_request__predict_proba: ClassVar = {"return_std": True, "quantiles": True}
    _for_classes: ClassVar = True
    _class_weight: Mapping[Any, float] | str | None = None  # as it was in the last fit
    _class_ranks: tuple[int, ...] | None = None  # of ordered classes, from the lowest

    def __init__(
        self,
        likelihood: str | BaseEstimator = "logistic",
        *,
        terms: Any = None,
        hidden_layer_sizes: int | Sequence[int] = (),
        activation: str = "tanh",
        prior: str | BaseEstimator = "gaussian",
        prior_precision: Any = "auto",
        solver: str | BaseEstimator = "auto",
        covariance_type: str = "auto",
        learning_rate: float | str = "auto",
        temperature: float = 1.0,
        batch_size: int | str = "auto",
        max_iter: int | str = "auto",
        tol: float | str = "auto",
        fit_intercept: bool = True,
        standardize: bool = True,
        half_life: float | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        calibration: str | None = "auto",
        warm_start: bool = False,
        random_state: Seed = None,
        verbose: bool = False,
        device: str | None = None,
    ) -> None:
        self.likelihood = likelihood
        self.terms = terms
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.prior = prior
        self.prior_precision = prior_precision
        self.solver = solver
        self.covariance_type = covariance_type
        self.learning_rate = learning_rate
        self.temperature = temperature
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.half_life = half_life
        self.class_weight = class_weight
        self.calibration = calibration
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
        self.device = device

    def _read_order(self, y: Any, settings: Settings) -> Settings:
        if not settings.traits.is_ordered:
            return settings
        given = getattr(self.likelihood, "classes", None)
        if given is not None and (isinstance(given, str) or not np.iterable(given)):
            raise ValueError(
                f"likelihood__classes must be None or a list of labels; got {given!r}."
            )
        order = declared_order(y) if given is None else list(given)
        return replace(settings, class_order=None if order is None else tuple(order))

    def _learn_classes(self, y: Array, weight: Array | None, settings: Settings) -> Settings:
        classes = check_labels(y)
        if self.warm_start and self._is_fitted and not np.array_equal(self.classes_, classes):
            raise ValueError(
                f"warm_start=True needs the classes of the last fit, {self.classes_.tolist()}; y "
                f"has {classes.tolist()}. Set warm_start=False to start afresh."
            )
        self.classes_: Array = classes
        self._class_weight = copy(self.class_weight)
        self._class_ranks = _ranks(classes, settings)
        settings = self._with_classes(y, weight, settings)
        present = classes
        if weight is not None or self.class_weight is not None:
            indices, weight = self._encode_target(
                y, weight, settings.traits, settings.class_weights
            )
            present = classes[np.bincount(indices.astype(np.intp), weight) > 0]
        if len(present) < 2:
            raise ValueError(
                f"y has only one class with positive weight, or none: {present.tolist()}. "
                "A classifier needs rows of at least two classes."
            )
        return settings

    def _stream_classes(
        self, y: Array, classes: Any, settings: Settings, *, is_first: bool
    ) -> Settings:
        if is_first and classes is None:
            classes = settings.class_order
        self.classes_ = stream_classes(self, y, classes, is_first=is_first)
        if is_first or settings.class_order is not None:
            ranks = _ranks(self.classes_, settings)
            if not is_first and self._class_ranks not in (None, ranks):
                raise ValueError(
                    "The order of the classes has changed. Call fit, or start from a clone."
                )
            self._class_ranks = ranks
        self._class_weight = copy(self.class_weight)
        return self._with_classes(y, None, settings)

    def _with_classes(self, y: Array, weight: Array | None, settings: Settings) -> Settings:
        weights = self._class_weights(y, weight)
        return replace(
            settings,
            n_classes=len(self.classes_),
            class_weights=weights,
            class_ranks=self._class_ranks,
        )

    def _class_weights(self, y: Array, weight: Array | None) -> Array | None:
        if self._class_weight is None:
            return None
        totals = np.bincount(known_labels(y, self.classes_), weight, len(self.classes_))
        weights = weights_of_classes(self._class_weight, self.classes_, totals)
        return None if np.all(weights == 1) else weights

    def _encode_target(
        self, y: Array, weight: Array | None, traits: Traits, class_weights: Array | None
    ) -> tuple[Array, Array | None]:
        indices = known_labels(y, self.classes_)
        if class_weights is not None:
            weight = class_weights[indices] * (1.0 if weight is None else weight)
        return indices.astype(np.float64), weight

    @only_if(can_stream)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the posterior with more rows. This can also continue from `fit`.

        `classes` lists every label, and is needed only if the first batch lacks some.
        A batch that is refused leaves the estimator as it was.
        """
        return self._partial_fit(X, y, sample_weight, classes)

    def _summarize(
        self, X: Any, *summaries: Callable[[Probabilities], Array], with_uncertainty: bool = False
    ) -> list[Array]:
        """Return each summary of the rows' class probabilities, computed a block at a time."""
        with self._predicting(X, with_uncertainty=with_uncertainty) as X:
            link, dtype = class_link(self._result), result_dtype(X)

            def block(*logits: Array) -> list[Array]:
                return [as_float(summary(link(*logits)), dtype) for summary in summaries]

            return map_logits(self._result, X, block)

    @only_if(_has_probabilities)
    @lazy_on_dask
    def predict_proba(self, X: Any, return_std: bool = False, *, quantiles: Any = None) -> Any:
        """Return the class probabilities, of shape (n, K), averaged over the posterior.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n, n_features)
        return_std : bool, default=False
            Return ``(proba, std)``, with the posterior standard deviation of each probability.
        quantiles : sequence of float, default=None
            Return these quantiles of each probability instead, of shape (n, K, len(quantiles)).
            Not with `return_std`.
        """
        levels = requested_quantiles(quantiles, return_std)
        if levels is not None:
            return self._summarize(X, lambda p: p.quantiles(levels), with_uncertainty=True)[0]
        if return_std:
            return tuple(
                self._summarize(X, lambda p: p.mean(), lambda p: p.std(), with_uncertainty=True)
            )
        return self._summarize(X, lambda p: p.mean())[0]

    @only_if(_has_probabilities)
    @lazy_on_dask
    def predict_log_proba(self, X: Any) -> Array:
        """Return the log of `predict_proba`, which is finite even where that rounds to zero."""
        logs = self._summarize(X, lambda p: p.log_mean())[0]
        with device_of(logs).active():
            # A probability that rounds to 1, as it can in float32, must have a log of 0.
            xp = namespace(logs)
            return xp.where(logs > -xp.finfo(logs.dtype).eps / 4, xp.zeros_like(logs), logs)

    @lazy_on_dask
    def decision_function(self, X: Any) -> Array:
        """Return the predictive log-odds, of shape (n,), or `predict_log_proba` past two classes.

        For a loss that gives no probabilities, it is the mean margin.
        """
        if self._is_fitted and self._result.traits.link == "margin":
            with self._predicting(X) as X:
                return as_float(mean_outputs(self._result, X)[:, 0], result_dtype(X))
        scores = self._summarize(X, lambda p: p.log_mean())[0]
        with device_of(scores).active():
            return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    @lazy_on_dask
    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row. Text labels come as a NumPy array."""
        if self._is_fitted and mean_output_decides(self._result):
            with self._predicting(X) as X:  # The variance cannot change which side a row is on.
                xp = namespace(X)
                indices = xp.astype(mean_outputs(self._result, X)[:, 0] > 0, xp.int64)
        else:
            proba = self._summarize(X, lambda p: p.mean())[0]
            with device_of(proba).active():
                indices = namespace(proba).argmax(proba, axis=1)
        if self.classes_.dtype.kind not in "biuf":
            return self.classes_[to_host(indices)]
        device = device_of(indices)
        with device.active():
            return device.xp.take(device.move(self.classes_), indices)

    def predict_dist(self, X: Any) -> ClassDistribution:
        """Return the posterior distribution of each row's class probabilities."""
        if is_dask(X):
            return cast(ClassDistribution, LazyDistribution(self, X))
        with self._predicting(X, with_uncertainty=True) as X:
            return self._distribution(X)

    def _distribution(self, X: Array) -> ClassDistribution:
        if self._result.traits.link == "margin":
            raise ValueError(_NO_PROBABILITIES)
        logits = map_logits(self._result, X)
        return ClassDistribution(class_link(self._result), logits, self.classes_, result_dtype(X))

    @only_if(_has_probabilities)
    def sample_proba(
        self, X: Any, n_samples: int = 1, random_state: Seed = None, *, n_classes: int = 2
    ) -> Array:
        """Return probabilities of shape (n, K, n_samples), each from one draw of the weights.

        ``random_state=None`` draws afresh at each call. Before any row has been fitted, the draws
        come from the prior, and K is `n_classes`.
        """
        n_samples, rng = checks.count("n_samples", n_samples), generator(random_state)
        if is_dask(X):
            return LazyRows(self, X).draws(lambda e, X, r, _: e.sample_proba(X, n_samples, r), rng)
        if checks.count("n_classes", n_classes) < 2:
            raise ValueError(f"n_classes must be at least 2; got {n_classes}.")
        model = self._or_prior(X, n_classes)
        with model._predicting(X, with_uncertainty=True) as checked:
            proba = sample_probabilities(model._result, checked, n_samples, rng, model._new_rows(X))
            return as_float(proba, result_dtype(checked))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict`."""
        if is_dask(X):
            return LazyRows(self, X).means(lambda e, X, y: [e.predict(X) == y], y, sample_weight)[0]
        predicted = to_host(self.predict(X))
        weight = check_weights(sample_weight, len(predicted))
        y = column_in_memory("y", y)
        if y.dtype.hasobject:  # Only an array of objects can mix text with missing values.
            checks.distinct_labels(y)
        return accuracy_score(y, predicted, sample_weight=weight)

    def __sklearn_tags__(self) -> Tags:
        tags, traits = super().__sklearn_tags__(), self._traits
        tags.classifier_tags.multi_class = traits is None or traits.multiclass
        return tags
