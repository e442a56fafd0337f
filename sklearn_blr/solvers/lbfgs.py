"""L-BFGS acceleration of the full-batch solver, with the rule's own step as the preconditioner.

The natural gradient ignores how the variance of a row's output changes that row's gradient. On
nearly separable data the plain rule therefore converges slowly in the scale of the weights, and
oscillates in their variances. The free energy is convex in the mean and a Cholesky factor, so a
quasi-Newton method in q's whitened coordinates learns those directions in a few steps.

An L-BFGS step is not a step of the rule, but it has the same fixed point.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from sklearn_blr.backend import Array, namespace, read_back
from sklearn_blr.solvers.objective import SearchDirection

# The number of past steps that are remembered. More would cost time and memory in every step, and
# older steps were measured in the whitened coordinates of a q that has since moved.
_MAX_PAIRS = 8
# A large model remembers fewer steps, so that they take at most this many numbers (512 MiB).
_MAX_STORED_VALUES = 2**26


class _Pair(NamedTuple):
    """One past step and its effect on the gradient, as vectors in whitened coordinates."""

    taken: Array  # the step
    gradient_change: Array
    step_change: Array  # the preconditioner times `gradient_change`
    curvature: float  # ``taken @ gradient_change``


@dataclass(frozen=True)
class Memory:
    """The last few steps, from which L-BFGS estimates the inverse Hessian."""

    pairs: tuple[_Pair, ...] = ()
    scale: float = 1.0  # multiplies the preconditioner, to give the initial inverse Hessian

    def remember(self, taken: Array, before: SearchDirection, after: SearchDirection) -> Memory:
        """Return the memory with one more step, unless that step shows no positive curvature."""
        gradient_change = before.negative_gradient - after.negative_gradient
        step_change = before.step - after.step
        products = read_back((taken @ gradient_change, step_change @ gradient_change))
        curvature, squared_norm = map(float, products)
        if curvature <= 0 or squared_norm <= 0:
            return self
        n_kept = max(1, min(_MAX_PAIRS, _MAX_STORED_VALUES // (3 * taken.shape[0])))
        pairs = (*self.pairs, _Pair(taken, gradient_change, step_change, curvature))
        return Memory(pairs[-n_kept:], curvature / squared_norm)

    def step(self, direction: SearchDirection) -> Array:
        """Return the L-BFGS step in whitened coordinates, by the two-loop recursion.

        The preconditioner is never applied here. Its products are combined from the stored ones.
        """
        xp = namespace(direction.step)
        negative_gradient = xp.asarray(direction.negative_gradient, copy=True)
        step = xp.asarray(direction.step, copy=True)
        coefficients = []
        for pair in reversed(self.pairs):
            coefficients.append((pair.taken @ negative_gradient) / pair.curvature)
            negative_gradient -= coefficients[-1] * pair.gradient_change
            step -= coefficients[-1] * pair.step_change
        step *= self.scale
        for pair, coefficient in zip(self.pairs, reversed(coefficients), strict=True):
            step += (coefficient - (pair.gradient_change @ step) / pair.curvature) * pair.taken
        return step
