"""Find the minima of a function, and fit a mixture of Gaussians that starts from them.

`minimize` and `approximate` are the entry points. Both have three phases:

1. `multistart` finds the minima. It takes points from `starts`, descends from them with
   `local_refinement` or `evolution_strategy`, and records the results in `minima`. On a rugged
   function, `funnel` supplies one more start.
2. `laplace` puts a Gaussian at each minimum.
3. `mixture_fit` runs the Bayesian learning rule on the mixture, with the targets from `sites`.

Only the third phase is the rule. The package works in the unit coordinates of a `Domain`, with
NumPy arrays. Only the user's function runs on another device.
"""
