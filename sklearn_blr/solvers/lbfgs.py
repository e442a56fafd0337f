"""L-BFGS on top of the rule: the rule's own step is the preconditioner.

The natural gradient ignores how a row's variance feeds back into its gradient. On nearly separable
data that makes the plain rule crawl along the scale of the weights and zigzag in their variances.
The free energy is convex in the mean and a Cholesky factor, so a quasi-Newton method in q's
standard coordinates learns those directions in a few steps. The fixed point is unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sklearn_blr.backend import Array, namespace
from sklearn_blr.solvers.objective import SearchDirection

_MAX_PAIRS = 8
_MAX_STORED_VALUES = 2**26


class _Pair(NamedTuple):
    taken: Array
    gradient_change: Array
    step_change: Array  # the preconditioner times `gradient_change`
    curvature: float


@dataclass(frozen=True)
class Memory:
    """The last few steps and what they did to the natural gradient."""

    pairs: tuple[_Pair, ...] = ()
    scale: float = 1.0

    def remember(self, taken: Array, before: SearchDirection, after: SearchDirection) -> Memory:
        gradient_change, step_change = (
            before.negative_gradient - after.negative_gradient,
            before.step - after.step,
        )
        curvature, size = float(taken @ gradient_change), float(step_change @ gradient_change)
        if curvature <= 0 or size <= 0:
            return self
        room = max(1, min(_MAX_PAIRS, _MAX_STORED_VALUES // (3 * taken.shape[0])))
        pairs = (*self.pairs, _Pair(taken, gradient_change, step_change, curvature))
        return Memory(pairs[-room:], curvature / size)

    def step(self, direction: SearchDirection) -> Array:
        """The two-loop recursion, with the preconditioner's products taken from stored steps."""
        xp = namespace(direction.step)
        negative_gradient, step = (
            xp.asarray(direction.negative_gradient, copy=True),
            xp.asarray(direction.step, copy=True),
        )
        shares = []
        for pair in reversed(self.pairs):
            shares.append((pair.taken @ negative_gradient) / pair.curvature)
            negative_gradient -= shares[-1] * pair.gradient_change
            step -= shares[-1] * pair.step_change
        step *= self.scale
        for pair, share in zip(self.pairs, reversed(shares), strict=True):
            step += (share - (pair.gradient_change @ step) / pair.curvature) * pair.taken
        return step
