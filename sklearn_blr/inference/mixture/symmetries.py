"""The symmetries of a network, which are changes of its weights that leave its function alone.

Hidden units of one layer can be swapped. A tanh unit can also have all its signs flipped.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from sklearn_blr.backend import Array
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import DenseMatrix, SymmetricMatrix
from sklearn_blr.families.data_site import DataSite
from sklearn_blr.models.network.architecture import Network
from sklearn_blr.result import Component

# Wider layers are counted as this many units. Ten already have millions of permutations, far more
# than a mixture can have components.
_MAX_COUNTED_UNITS = 10


def _signs(network: Network) -> tuple[int, ...]:
    """Return the factors by which a hidden unit's weights can be multiplied."""
    return (1, -1) if network.activation == "tanh" else (1,)


def n_symmetries(network: Network) -> int:
    """Return the number of symmetries. A count in the millions may be an underestimate."""
    widths = [min(width, _MAX_COUNTED_UNITS) for width in network.sizes[1:-1]]
    return math.prod(math.factorial(width) * len(_signs(network)) ** width for width in widths)


def _symmetries(network: Network) -> Iterator[tuple[Array, Array]]:
    """Yield each symmetry as ``(order, signs)``, which maps weights w to ``signs * w[order]``.

    The first one is the identity.
    """
    by_layer = [
        product(permutations(range(width)), product(_signs(network), repeat=width))
        for width in network.sizes[1:-1]
    ]
    for choices in product(*by_layer):
        labels = np.arange(1, network.n_weights + 1)
        layers = network.layers(labels)
        for depth, (order, signs) in enumerate(choices):
            layers[depth][:] = layers[depth][list(order)] * np.array(signs)[:, None]
            layers[depth + 1][:, : len(order)] = layers[depth + 1][:, list(order)] * signs
        yield np.abs(labels) - 1, np.sign(labels)


def symmetric_copies(network: Network, component: Component) -> list[Component]:
    """Return the component under each symmetry, itself first. Its covariance must be full."""
    q, site, scores = component.gaussian, component.data_site, component.score_variance
    assert site is not None

    def transformed(order: Array, signs: Array) -> Component:
        mean, anchor, linear = (signs * v[order] for v in (q.mean, site.anchor, site.linear))

        def permuted(matrix: SymmetricMatrix) -> DenseMatrix:
            assert isinstance(matrix, DenseMatrix)
            return matrix.permuted(order, signs)

        return replace(
            component,
            q=Gaussian(mean, permuted(q.precision).factorize().compact()),
            data_site=DataSite(anchor, site.loss, linear, permuted(site.curvature)),
            score_variance=scores and permuted(scores),
            prior=replace(component.prior, precisions=component.prior.precisions[order]),
        )

    return [component, *(transformed(*symmetry) for symmetry in list(_symmetries(network))[1:])]
