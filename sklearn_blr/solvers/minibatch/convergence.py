"""The convergence test of the minibatch solvers, from the gradient averaged over many steps.

The lengths of the steps cannot serve, because the schedule shrinks them to zero in any case.
"""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array, as_float, namespace

# This many standard errors of a mean gradient are attributed to the draws of the weights. With
# fewer, the sampling noise of a converged fit would often fail the test.
_NOISE_ERRORS = 3.0


@dataclass(frozen=True)
class MeanGradient:
    """Running sums of the steps' negative gradients and of their squares, one for each weight."""

    n_steps: int = 0
    total: Array = 0.0
    squares: Array = 0.0

    def including(self, negative_gradient: Array) -> MeanGradient:
        """Return the sums with one more step."""
        value = as_float(negative_gradient)
        return MeanGradient(self.n_steps + 1, self.total + value, self.squares + value * value)

    def beyond_noise(self, origin: Array, minibatch_variance: Array) -> Array:
        """Return the mean minus `origin`, shrunk towards zero by its sampling noise.

        `minibatch_variance` is the part of the mean's apparent variance that comes from the choice
        of rows. That part cancels over whole epochs, so it does not count as noise.
        """
        xp = namespace(self.total)
        mean = self.total / self.n_steps
        variance = (self.squares / self.n_steps - mean * mean) / self.n_steps - minibatch_variance
        noise = _NOISE_ERRORS * xp.sqrt(xp.maximum(variance, 0.0))
        return xp.maximum(xp.abs(mean - origin) - noise, 0.0) * xp.sign(mean - origin)

    def in_standard_errors(
        self, information: Array, prior: Array, n_rows: float, n_epochs: int
    ) -> float:
        """Return the root mean square of the weights' score statistics.

        `information` is the diagonal of the rows' Fisher information, and `prior` holds the prior
        precisions. The sums cover `n_epochs` epochs of gradients that were divided by `n_rows`.
        """
        xp = namespace(information)
        score = n_rows * self.beyond_noise(0.0, information / (n_epochs * n_rows**2))
        return float(xp.sqrt(xp.mean(score**2 / xp.maximum(information + prior, 1e-300))))

    def change_of_signs(self, logit: Array) -> float:
        """Return the root mean square of the change still to come in the means of binary weights.

        For binary weights the averaged quantity is the rule's target for their `logit`.
        """
        xp = namespace(logit)
        change = xp.tanh(logit + self.beyond_noise(logit, 0.0)) - xp.tanh(logit)
        return float(xp.sqrt(xp.mean(change**2)))
