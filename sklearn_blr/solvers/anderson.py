"""Anderson acceleration of a fixed-point iteration on a few hyperparameters."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sklearn_blr.backend import Array

_MEMORY = 3  # earlier points. Older ones describe the map too far from where it is now.
# An extrapolation adds at most this to any coordinate of the plain step. The coordinates are logs,
# over which the map is nearly linear for about this distance.
_MAX_EXTRAPOLATION = 1.0
# Singular values below this share of the largest are dropped, because the map is only approximate.
_RCOND = 0.02


@dataclass(frozen=True)
class Anderson:
    """The last few points of an iteration, each with the plain step that it proposed."""

    points: tuple[Array, ...] = ()
    steps: tuple[Array, ...] = ()

    def step(self, point: Array, plain: Array, weights: Array) -> tuple[Array, Anderson]:
        """Return the step to take in place of the `plain` one, and the memory with this point.

        The step ends where a linear model of the map, fitted to the memory, has the least weighted
        residual. If that is no way along the plain step, the model is wrong and is forgotten.
        """
        memory = Anderson((*self.points[-_MEMORY:], point), (*self.steps[-_MEMORY:], plain))
        if not self.points:
            return plain, memory
        moves, changes = np.diff(memory.points, axis=0).T, np.diff(memory.steps, axis=0).T
        weighted = weights[:, None] * changes
        lengths = np.linalg.norm(weighted, axis=0) + 1e-300
        coefficients = np.linalg.lstsq(weighted / lengths, weights * plain, rcond=_RCOND)[0]
        extra = -(moves + changes) @ (coefficients / lengths)
        step = plain + np.clip(extra, -_MAX_EXTRAPOLATION, _MAX_EXTRAPOLATION)
        if (weights * step) @ (weights * plain) <= 0:
            return plain, Anderson((point,), (plain,))
        return step, memory
