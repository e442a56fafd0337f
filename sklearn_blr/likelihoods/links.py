"""The expected value of y given the first output f, and its moments when f is Gaussian.

`center` and `sd` are f's mean and standard deviation, each of shape (n, 1).
"""

from __future__ import annotations

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend import special as sf
from sklearn_blr.backend.quadrature import gauss_hermite, logistic_normal
from sklearn_blr.likelihoods.probabilities import N_BINARY_NODES

# Up to this variance, quadrature gives the spread of a probability. Beyond it a closed form does,
# whose terms would cancel at a small variance.
QUADRATURE_VARIANCE = 2.0


def inverse_link(link: str, f: Array) -> Array:
    if link == "identity":
        return f
    return namespace(f).exp(f) if link == "log" else sf.expit(f)


def link_function(link: str, values: Array) -> Array:
    xp = namespace(values)
    if link == "identity":
        return values
    return xp.log(values) if link == "log" else xp.log(values) - xp.log1p(-values)


def linked_mean(link: str, center: Array, sd: Array) -> Array:
    """Return the mean of the inverse link of f."""
    if link != "logit":
        return center if link == "identity" else namespace(sd).exp(center + sd**2 / 2)
    return logit_normal_moments(center, sd)[0]


def linked_std(link: str, center: Array, sd: Array) -> Array:
    """Return the standard deviation of the inverse link of f."""
    xp = namespace(sd)
    if link == "logit":
        return xp.sqrt(logit_normal_moments(center, sd)[1])
    if link == "log":
        return xp.exp(center + sd**2 + 0.5 * xp.log(-xp.expm1(-(sd**2))))
    return sd


def logit_normal_moments(center: Array, sd: Array) -> tuple[Array, Array, Array]:
    """Return the mean and the variance of p = sigmoid(f), and the mean of p (1 - p)."""
    xp = namespace(sd)
    mean, variance = -xp.abs(center[:, 0]), sd[:, 0] ** 2
    at_mean = sf.expit(mean)

    def powers(f: Array) -> tuple[Array, Array]:
        deviation = sf.expit(f) - at_mean
        return deviation, deviation**2

    bias, square = gauss_hermite(powers, mean, variance, N_BINARY_NODES)
    _, closed, product = logistic_normal(mean, variance)
    # Far in the tail, the closed form's absolute error would exceed the result.
    by_nodes = (variance < QUADRATURE_VARIANCE) | (mean < -3 * variance)
    smaller = xp.where(by_nodes, at_mean + bias, closed)
    spread = xp.where(by_nodes, square - bias**2, closed * (1 - closed) - product)
    spread = xp.maximum(spread, 0.0)
    moments = (
        xp.where(center[:, 0] > 0, 1 - smaller, smaller),
        spread,
        smaller * (1 - smaller) - spread,
    )
    return moments[0][:, None], moments[1][:, None], xp.maximum(moments[2], 0.0)[:, None]
