"""Integrate a linear model's posterior over its hyperparameters, and correct its skew.

A fit ends at the *mode*: one Gaussian, at the most probable hyperparameters. `integrate` replaces
it by a mixture, in the cheapest of four ways that is accurate enough:

- `fixed_site` varies the prior while the data's site stays as it is. It reads no rows.
- `refit` runs the rule again at each of several values of one prior scale.
- `chains` samples the weights and all hyperparameters by Markov chain Monte Carlo. On a tall table
  it reads only a `coreset` of the rows.
- `small_levels` integrates the levels of a larger model's `Group` by quadrature.
"""

from sklearn_blr.inference.integration.method import exact_posterior, integrate, uncorrected_group

__all__ = ["exact_posterior", "integrate", "uncorrected_group"]
