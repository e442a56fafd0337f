"""Learn from rows as they arrive, in constant memory.

A stream stores its recent rows in a buffer. The earlier rows are summarised by one accumulated
site, a quadratic approximation to their loss. From time to time a *refit* fits the buffer together
with that site, and updates the scaling and the hyperparameters. When the buffer is full, its rows
are added to the site and discarded. Between refits, `filtering` adds each new row to the current
posterior.
"""

from sklearn_blr.inference.stream.stream import Stream

__all__ = ["Stream"]
