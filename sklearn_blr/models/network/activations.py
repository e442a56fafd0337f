"""The functions of a network's hidden units, with their first two derivatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from sklearn_blr.backend import Array, namespace
from sklearn_blr.backend.special import normal_cdf, normal_pdf


class Activation(NamedTuple):
    """An activation function h = value(z), with its first derivative, `slope`, and its second.

    The derivatives take both z and h, and use whichever is cheaper.
    """

    value: Callable[[Array], Array]
    slope: Callable[[Array, Array], Array]
    second_derivative: Callable[[Array, Array], Array]


ACTIVATIONS = {
    "tanh": Activation(
        lambda z: namespace(z).tanh(z),
        lambda z, h: 1 - h * h,
        lambda z, h: 2 * h * (h * h - 1),
    ),
    "relu": Activation(
        lambda z: namespace(z).maximum(z, 0.0),
        lambda z, h: namespace(z).astype(z > 0, z.dtype),
        lambda z, h: namespace(z).zeros_like(z),
    ),
    "gelu": Activation(
        lambda z: z * normal_cdf(z),
        lambda z, h: normal_cdf(z) + z * normal_pdf(z),
        lambda z, h: (2 - z * z) * normal_pdf(z),
    ),
}
