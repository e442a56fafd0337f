"""For minibatches: how far the gradient, averaged over a window of steps, still pulls the weights.

The steps themselves would say nothing, as the schedule shrinks them to zero in any case.
"""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array, as_float, namespace

_NOISE_ERRORS = 3.0  # So many standard errors of a pull are put down to the draws of the weights.


@dataclass(frozen=True)
class Pull:
    """The sums of the steps' descents and of their squares."""

    n_steps: int = 0
    total: Array = 0.0
    squares: Array = 0.0

    def including(self, descent: Array) -> Pull:
        descent = as_float(descent)
        return Pull(self.n_steps + 1, self.total + descent, self.squares + descent * descent)

    def beyond_noise(self, origin: Array, cancelled: Array) -> Array:
        """The mean, less `origin`. `cancelled` is the rows' noise, which whole epochs remove."""
        xp, mean = namespace(self.total), self.total / self.n_steps
        variance = (self.squares / self.n_steps - mean * mean) / self.n_steps - cancelled
        noise = _NOISE_ERRORS * xp.sqrt(xp.maximum(variance, 0.0))
        return xp.maximum(xp.abs(mean - origin) - noise, 0.0) * xp.sign(mean - origin)

    def in_standard_errors(
        self, information: Array, prior: Array, n_rows: float, n_epochs: int
    ) -> float:
        """A score statistic's root mean square. `information` is the rows' for each weight."""
        xp = namespace(information)
        score = n_rows * self.beyond_noise(0.0, information / (n_epochs * n_rows**2))
        return float(xp.sqrt(xp.mean(score**2 / xp.maximum(information + prior, 1e-300))))

    def on_signs(self, logit: Array) -> float:
        """For binary weights the target is a logit, so it says where their means would go."""
        xp = namespace(logit)
        moved = xp.tanh(logit + self.beyond_noise(logit, 0.0)) - xp.tanh(logit)
        return float(xp.sqrt(xp.mean(moved**2)))
