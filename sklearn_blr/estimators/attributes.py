"""Derive the fitted attributes of a regressor or a classifier from its `FitResult`.

Each function returns a dict from an attribute's name to its value. `state.FROM_RESULT` lists every
name that can occur.
"""

from __future__ import annotations

from typing import Any

from sklearn_blr.backend import Array
from sklearn_blr.likelihoods import Likelihood
from sklearn_blr.posterior import Posterior, mean_layers
from sklearn_blr.result import FitResult
from sklearn_blr.terms.encoding import Encoding

# A wide fit gives up its rows at once, so that a saved copy predicts the same digits. Sparse rows
# whose basis would have more entries than this stay until the model is saved, as they are smaller.
_MAX_BASIS_ENTRIES = 2**20


def as_kept(result: FitResult) -> FitResult:
    """Return the result in the form that an estimator keeps."""
    return result.without_rows(_MAX_BASIS_ENTRIES)


def fitted_attributes(
    result: FitResult, likelihood: Likelihood, dtype: str, encoding: Encoding | None
) -> dict[str, Any]:
    """Return all the attributes of an estimator's own fit. `dtype` is that of X."""
    diagnostics = result.diagnostics
    attributes: dict[str, Any] = posterior_attributes(result, dtype, encoding) | {
        "prior_precision_": _as_reported(result.mode.prior.reported),
        "likelihood_": likelihood,
        "solver_": result.solver,
        "covariance_type_": "kronecker" if result.mode.kronecker else result.covariance_type,
        "elbo_": diagnostics.elbo,
        "loss_curve_": diagnostics.loss_curve.tolist(),
        "n_iter_": diagnostics.loss_curve.size,
        "n_rejected_steps_": diagnostics.n_rejected,
        "converged_": diagnostics.converged,
    }
    if result.n_classes:
        attributes["calibration_"] = result.calibration.factor if result.calibration else 1.0
    if not result.model.is_linear:
        layers = [
            _split_layer(layer, n_inputs, attributes["_dtype"])
            for layer, n_inputs in zip(mean_layers(result), result.model.sizes, strict=False)
        ]
        attributes["coefs_"] = [weights.T for weights, _ in layers]
        attributes["intercepts_"] = [biases for _, biases in layers]
    return attributes


def posterior_attributes(
    result: FitResult, dtype: str, encoding: Encoding | None
) -> dict[str, Any]:
    """Return the attributes that a mixture has too: the result, and a summary of the weights."""
    dtype, posterior = (
        output_dtype(result, dtype),
        Posterior(result, reporting_matrix(result, encoding)),
    )
    attributes = {"_result": result, "_dtype": dtype, "posterior_": posterior}
    if result.model.is_linear:
        coef, intercept = _coefficients(result, posterior.mean, dtype)
        coef_std, intercept_std = _coefficients(result, posterior.centered_std, dtype)
        attributes.update(
            coef_=coef, intercept_=intercept, coef_std_=coef_std, intercept_std_=intercept_std
        )
    return attributes


def reporting_matrix(result: FitResult, encoding: Encoding | None) -> Array | None:
    """Return the matrix from one output's weights to those that the user sees, if they differ."""
    if encoding is None or not result.model.is_linear:
        return None
    return encoding.reporting_matrix(intercept=result.scaling.intercept)


def output_dtype(result: FitResult, dtype: str) -> str:
    """Return `dtype`, unless it is float32 and that would round the model's intervals."""
    return "float64" if dtype == "float32" and not result.suits_float32 else dtype


def _coefficients(result: FitResult, weights: Array, dtype: str) -> tuple[Array, Any]:
    """Return a linear model's flat weights in the shapes of `coef_` and `intercept_`."""
    by_output = weights.reshape(result.n_reported_outputs, -1)
    slopes, intercepts = _split_layer(by_output, by_output.shape[1] - result.model.biases, dtype)
    return (slopes, intercepts) if result.n_classes else (slopes[0], intercepts[0])


def _split_layer(layer: Array, n_inputs: int, dtype: str) -> tuple[Array, Array]:
    """Return a layer's weights, of shape (n_outputs, n_inputs), and its biases.

    The biases are the last column of `layer`. They are zero if the model has no intercept.
    """
    weights, biases = layer[:, :n_inputs], layer[:, n_inputs:].sum(axis=1)
    return weights.astype(dtype), biases.astype(dtype)


def _as_reported(precision: Array | dict[str, Array]) -> Any:
    """Return a copy of the prior's precision, in which a single value is a Python float."""
    if isinstance(precision, dict):
        return {label: _as_reported(value) for label, value in precision.items()}
    return precision.copy() if precision.ndim else float(precision)
