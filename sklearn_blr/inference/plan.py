"""Decide which solver and covariance a fit gets, and refuse combinations that cannot work."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sklearn_blr.families.stochastic import Bernoulli, MeanField
from sklearn_blr.inference.settings import Settings
from sklearn_blr.likelihoods.ordinal import MAX_ORDERED_CLASSES
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.solvers.table import SOLVER_SPECS, Exact, Online

# The most weights in a network. A vector of so many takes 80 MB, and a solver keeps several.
MAX_NETWORK_WEIGHTS = 10**7
# The most classes. Every pass integrates over all classes for each row, so more classes would take
# hours and gigabytes.
MAX_CLASSES = 10_000
# Past this many classes a fit takes minutes, so it first checks that y is no identifier.
MANY_CLASSES = 1000
# "auto" keeps a full covariance up to this many weights, where factorising it takes a fraction of
# a second. The online Newton step, which updates one for every row, is limited to as many.
AUTO_FULL_WEIGHTS = 2048
# A full covariance of this many weights takes 200 MB, and a fit holds several.
MAX_FULL_WEIGHTS = 5000
# "auto" keeps a full covariance up to this many classes, because each row then factorises a classes
# x classes matrix.
_AUTO_FULL_CLASSES = 64
# "auto" keeps a block covariance up to this many entries: as many as its largest full one has.
_AUTO_BLOCK_ENTRIES = AUTO_FULL_WEIGHTS**2
# The most entries in a block covariance: `MAX_FULL_WEIGHTS` squared, rounded up to a power of two.
MAX_BLOCK_ENTRIES = 2**25
# Multiplications, rows x weights^2, up to which a Gauss-Newton step takes about a second.
_AUTO_GAUSS_NEWTON_WORK = 2e10
# Up to this many weights a direct fit is as fast as one in the row space.
_ROW_SPACE_WEIGHTS = 256


def network_for(settings: Settings, n_features: int, n_classes: int) -> Network:
    """Return the architecture that these settings give, with or without hidden layers.

    With K >= 3 classes, a minibatch solver gets K outputs. Other solvers get K - 1 contrasts.
    """
    is_softmax = settings.traits.is_softmax(n_classes)
    n_outputs = n_classes - (not settings.solver.is_stochastic) if is_softmax else 0
    sizes = (n_features, *settings.hidden_layer_sizes, n_outputs or settings.traits.n_outputs)
    return Network(sizes, settings.activation, settings.fit_intercept)


def plan(settings: Settings, n_rows: int, n_features: int, n_classes: int) -> Settings:
    """Return the settings with the solver and the covariance type decided.

    `n_classes` is 0 for regression. Raise `ValueError` if the settings cannot work together.
    """
    settings = replace(settings, n_classes=n_classes)
    check_class_count(n_classes, None if settings.is_stream else n_rows)
    if settings.is_partitioned:
        _check_partitioned(settings, n_features)
    if settings.solver.is_online:
        _check_online(settings, n_features)
    if settings.hidden_layer_sizes:
        if settings.solver_is_auto:
            settings = with_solver(settings, "gauss_newton")
            if not _suits_gauss_newton(settings, n_rows, n_features, n_classes):
                settings = with_solver(settings, "ivon")
        _check_network(settings, network_for(settings, n_features, n_classes), n_rows)
    _check_likelihood(settings, n_classes)
    _check_prior(settings)
    _check_terms(settings, n_features)
    if settings.solver.is_stochastic:
        _check_stochastic(settings)
        return replace(settings, covariance_type="diag" if settings.solver.has_posterior else None)
    if settings.hidden_layer_sizes:
        return replace(settings, covariance_type="full")
    return replace(settings, covariance_type=_covariance_type(settings, n_rows, n_features))


def uses_row_space(settings: Settings, n_rows: int, n_features: int) -> bool:
    """Return whether a linear model's full covariance is to be kept in the space of the rows."""
    width = n_features + settings.fit_intercept
    is_wide = width > max(min(2 * n_rows, AUTO_FULL_WEIGHTS), n_rows, _ROW_SPACE_WEIGHTS)
    is_single = settings.n_outputs == 1 and settings.covariance_type != "diag"
    has_all_rows = not (settings.may_have_past or settings.is_partitioned)
    return is_wide and is_single and has_all_rows and not settings.has_correlations


def _covariance_type(settings: Settings, n_rows: int, n_features: int) -> str:
    """Return a linear model's richest affordable type, or the given one if it is within limits."""
    given, n_blocks = settings.covariance_type, settings.n_outputs
    is_in_row_space = uses_row_space(settings, n_rows, n_features)
    width = n_rows if is_in_row_space else n_features + settings.fit_intercept
    n_weights, n_entries = n_blocks * width, n_blocks * width**2
    if given is None:
        if n_weights <= AUTO_FULL_WEIGHTS and n_blocks <= _AUTO_FULL_CLASSES:
            return "full"
        return "block" if n_blocks > 1 and n_entries <= _AUTO_BLOCK_ENTRIES else "diag"
    is_one_block = given == "full" or (given == "block" and n_blocks == 1)
    if is_one_block and n_weights > MAX_FULL_WEIGHTS:
        raise ValueError(
            f"covariance_type={given!r} is limited to {MAX_FULL_WEIGHTS:,} "
            f"weights (in fit with one output, weights or rows), and this model has "
            f"{n_weights:,}. Use covariance_type='diag'."
        )
    if given == "block" and n_entries > MAX_BLOCK_ENTRIES:
        raise ValueError(
            f"covariance_type='block' is limited to {MAX_BLOCK_ENTRIES:,} entries (classes x "
            f"features^2), and this model has {n_entries:,}. Use covariance_type='diag'."
        )
    return given


def check_class_count(n_classes: int, n_rows: int | None) -> None:
    """Refuse too many classes. `n_rows` is None for a stream, whose length is unknown."""
    way_out = "Merge rare classes or, if y is a quantity, use BLRRegressor."
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"A classifier is limited to {MAX_CLASSES:,} classes, and y or `classes` has "
            f"{n_classes:,}. {way_out}"
        )
    if n_rows is not None and n_classes > max(MANY_CLASSES, n_rows / 2):
        raise ValueError(
            f"y has {n_classes:,} classes in {n_rows:,} rows, as an identifier would. Past "
            f"{MANY_CLASSES:,} classes, fit needs two rows a class on average. {way_out}"
        )


def _check_partitioned(settings: Settings, n_features: int) -> None:
    """Refuse settings that need minibatches, because the rows are on Dask.

    A round trip to the workers for each minibatch would take far longer than the work on it.
    """
    other = "gauss_newton" if settings.hidden_layer_sizes else "von"
    instead = "call X.compute() if it fits in memory"
    if settings.solver.is_stochastic:
        raise ValueError(
            f"solver={settings.solver.name!r} takes minibatches, so it cannot run on Dask. Use "
            f"solver={other!r} or 'auto', or {instead}."
        )
    if settings.batch_size is not None:
        raise ValueError(
            f"Minibatches cannot run on Dask, where solver={other!r} takes all rows in each step. "
            f"Leave batch_size at 'auto', or {instead}."
        )
    if not settings.hidden_layer_sizes:
        return
    size = network_for(settings, n_features, settings.n_classes).n_weights
    if size > MAX_FULL_WEIGHTS or settings.covariance_type not in (None, "full"):
        raise ValueError(
            f"On Dask a network needs solver='gauss_newton', with covariance_type='full' and at "
            f"most {MAX_FULL_WEIGHTS:,} weights; this one has {size:,}. Change hidden_layer_sizes "
            f"or covariance_type, or {instead}."
        )


def _check_online(settings: Settings, n_features: int) -> None:
    """Refuse settings that an online solver cannot use.

    Its regret bound needs a convex loss, with a bounded gradient within `solver__radius` of zero.
    """
    name, traits = settings.solver.name, settings.traits
    is_full = settings.solver.curvature is Online.OUTER_PRODUCT
    unsupported = {
        "hidden_layer_sizes": settings.hidden_layer_sizes,
        "prior": settings.prior != "gaussian" or settings.groups,
        "prior_precision": settings.has_given_prior,
        "half_life": settings.half_life,
        "batch_size": settings.batch_size not in (None, 1),
        "temperature": settings.temperature != 1,
    }
    if parameter := next((key for key, is_set in unsupported.items() if is_set), None):
        raise ValueError(
            f"solver={name!r} fits a linear model row by row, within solver__radius, and takes no "
            f"{parameter}. Leave that at its default, or use solver='auto'."
        )
    if not traits.convex or (is_full and not traits.smooth):
        raise ValueError(
            f"solver={name!r} has no regret bound with likelihood={settings.likelihood_class}(). "
            f"Use solver={'ogd' if traits.convex else 'auto'!r}, which has partial_fit too."
        )
    size = network_for(settings, n_features, settings.n_classes).n_weights
    if is_full and size > AUTO_FULL_WEIGHTS:
        raise ValueError(
            f"solver={name!r} is limited to {AUTO_FULL_WEIGHTS:,} weights, and this model has "
            f"{size:,}. Use solver='ogd'."
        )


def _check_likelihood(settings: Settings, n_classes: int) -> None:
    """Refuse a likelihood that does not suit the number of classes or the solver."""
    traits, solver = settings.traits, settings.solver
    if n_classes > 2 and not traits.multiclass:
        raise ValueError(
            f"Only binary classification is supported by likelihood={settings.likelihood_class}(), "
            f"and y has {n_classes} classes. Use likelihood='logistic', or a OneVsRestClassifier."
        )
    if traits.is_ordered and n_classes > MAX_ORDERED_CLASSES:
        raise ValueError(
            f"Ordinal is limited to {MAX_ORDERED_CLASSES} classes, and y has {n_classes:,}. Merge "
            "neighbouring classes, or use BLRRegressor."
        )
    if solver.at_mean and not solver.is_stochastic and not traits.smooth:
        raise ValueError(
            f"solver={solver.name!r} needs a second derivative, which likelihood="
            f"{settings.likelihood_class}() does not have. Use solver='auto'."
        )


def _check_prior(settings: Settings) -> None:
    """Refuse a prior that does not suit `prior_precision`, the model or the solver."""
    name = "prior__groups" if settings.prior == "gaussian" else f"prior={settings.prior!r}"
    if settings.prior == "ard" and settings.has_given_prior:
        raise ValueError(
            "prior='ard' learns each feature's precision, so prior_precision must be 'auto'. To "
            "fix them, use prior='gaussian'."
        )
    if settings.prior == "horseshoe" and settings.hidden_layer_sizes:
        raise ValueError(f"{name} fits only linear models. With hidden_layer_sizes, use 'ard'.")
    if settings.prior == "horseshoe" and not np.any(settings.prior_precision != 0):
        raise ValueError(f"{name} cannot be flat. Use prior_precision='auto', or prior='gaussian'.")
    if settings.has_hierarchy and settings.solver.is_stochastic:
        other = "gauss_newton" if settings.hidden_layer_sizes else "auto"
        raise ValueError(
            f"{name} is learnt from a posterior that solver={settings.solver.name!r} does not "
            f"measure well enough. Use solver={other!r}, or prior='gaussian' without groups."
        )


def _check_terms(settings: Settings, n_features: int) -> None:
    """Refuse terms whose priors this model cannot have."""
    if (terms := settings.terms) is None:
        return
    if settings.traits.is_softmax(settings.n_classes) and terms.mean.any():
        raise ValueError(
            "With three or more classes a column has a weight for each class, so one prior mean "
            "cannot describe it. Leave Linear's mean at 0."
        )
    if settings.has_correlations and settings.covariance_type == "diag":
        raise ValueError(
            "covariance_type='diag' cannot learn how a Group's slopes are correlated. Leave it at "
            "'auto', or give the Group correlated=False."
        )
    if terms.has_slopes and settings.is_stream:
        n_weights = settings.n_outputs * (n_features + settings.fit_intercept)
        if n_weights > AUTO_FULL_WEIGHTS:
            raise ValueError(
                f"With random slopes, partial_fit is limited to {AUTO_FULL_WEIGHTS:,} weights, and "
                f"this model has {n_weights:,}. Use fit, which also takes a Dask frame."
            )


def with_solver(settings: Settings, name: str) -> Settings:
    """Return the settings with the named solver, at that solver's default parameters."""
    return replace(
        settings, solver=SOLVER_SPECS[name], solver_parameters=SOLVER_SPECS[name].parameters()
    )


def _suits_gauss_newton(settings: Settings, n_rows: int, n_features: int, n_classes: int) -> bool:
    """Return whether solver="auto" should fit this network by Gauss-Newton, and not by IVON."""
    if settings.covariance_type is not None:
        return settings.covariance_type != "diag"
    if settings.has_hierarchy or settings.is_partitioned:
        return True
    size = network_for(settings, n_features, n_classes).n_weights
    is_small = size <= AUTO_FULL_WEIGHTS and n_rows * size**2 <= _AUTO_GAUSS_NEWTON_WORK
    is_softmax = settings.traits.is_softmax(n_classes)
    return is_small and not is_softmax and not settings.minibatch_for(n_rows)


def _check_network(settings: Settings, network: Network, n_rows: int) -> None:
    """Refuse a network that is too large, or that the solver or the prior cannot serve."""
    solver, size = settings.solver, network.n_weights
    if size > MAX_NETWORK_WEIGHTS:
        raise ValueError(
            f"hidden_layer_sizes={settings.hidden_layer_sizes} gives {size:,} weights, and a "
            f"network is limited to {MAX_NETWORK_WEIGHTS:,}. Use fewer units or features."
        )
    if solver.curvature is Exact.HESSIAN:
        raise ValueError(
            f"solver={solver.name!r} fits only linear models. With hidden_layer_sizes, use "
            "solver='gauss_newton' or 'ivon', or leave it at 'auto'."
        )
    if _has_flat_weights(settings) and solver.has_posterior:
        raise ValueError(
            "With prior_precision=0 a network has no posterior: the rows never determine all its "
            "weights. Use prior_precision='auto', or solver='adam' for a point estimate."
        )
    if solver.is_stochastic:
        return
    if settings.covariance_type not in (None, "full"):
        raise ValueError(
            f"covariance_type={settings.covariance_type!r} does not suit a network with "
            f"solver={solver.name!r}. Use 'full', or solver='ivon' with 'diag'."
        )
    if settings.minibatch_for(n_rows):
        raise ValueError(
            f"solver={solver.name!r}, which covariance_type='full' needs, takes a network's rows "
            "all at once. Leave batch_size at 'auto', or use solver='ivon' with 'diag'."
        )
    if size > MAX_FULL_WEIGHTS:
        raise ValueError(
            f"solver={solver.name!r} and covariance_type='full' are limited to "
            f"{MAX_FULL_WEIGHTS:,} weights, and this network has {size:,}. Use solver='ivon' with "
            "covariance_type='diag'."
        )


def _check_stochastic(settings: Settings) -> None:
    """Refuse settings that a minibatch solver cannot use."""
    solver = settings.solver
    if settings.covariance_type not in (None, "diag"):
        other = "gauss_newton" if settings.hidden_layer_sizes else "von"
        raise ValueError(
            f"solver={solver.name!r} cannot learn covariance_type={settings.covariance_type!r}. "
            f"Leave that at 'auto', or use solver={other!r}."
        )
    is_linear = not settings.hidden_layer_sizes
    if solver.family is Bernoulli and is_linear and settings.traits.n_outputs > 1:
        raise ValueError(
            f"solver={solver.name!r} cannot fit a linear model with "
            f"likelihood={settings.traits.name!r}: "
            "weights of one fixed size cannot follow its second output. Use solver='auto', or "
            "give hidden_layer_sizes."
        )
    if solver.family is Bernoulli and _has_flat_weights(settings):
        raise ValueError(
            f"solver={solver.name!r} takes the size of its weights from prior_precision, which "
            "therefore cannot be 0. Use 1 for weights of -1 or +1, or 'auto'."
        )


def _has_flat_weights(settings: Settings) -> bool:
    """Return whether the user gave any weight a prior precision of zero."""
    given = [settings.prior_precision, *(settings.named_precisions or {}).values()]
    return any(precisions is not None and not np.all(precisions) for precisions in given)


def learns_prior(settings: Settings) -> bool:
    """Return whether the solver's posterior is good enough to learn the prior's scales from.

    The posterior must be Gaussian. A network's must also have a full covariance, because scales
    learnt from a diagonal one would switch off units that the network needs.
    """
    solver = settings.solver
    is_linear_gaussian = solver.family is MeanField and not settings.hidden_layer_sizes
    return solver.has_posterior and (is_linear_gaussian or not solver.is_stochastic)
