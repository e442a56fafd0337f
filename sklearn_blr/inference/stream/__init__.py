"""Learn from rows as they arrive, in constant memory.

The posterior is the prior, the site of the rows that are gone, and the sites of a few recent rows.
Those are fitted again from time to time, together with the scales and the hyperparameters, and then
join the past. In between, `filtering` adds each new row's site to the posterior as it stands.
"""

from sklearn_blr.inference.stream.stream import Stream

__all__ = ["Stream"]
