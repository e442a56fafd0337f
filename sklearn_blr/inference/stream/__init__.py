"""Learn from rows as they arrive, in any order and in constant memory.

A stream keeps its recent rows in a `buffer`, which is never saved. From time to time a *refit* fits
those rows together with a summary of the earlier ones, and updates the scaling and the
hyperparameters. When the buffer is full, or the model is saved, its rows join the summary and are
discarded. Between refits, `filtering` adds each new row to the current posterior.

A `linear` model's summary is a site, a quadratic approximation to the rows' loss (`past`). A few
dozen Gaussian cells of those rows tell how that site changes with the weights (`stand_in`). When
the rows change, a `network` is refitted on synthetic rows from such cells.

`corrected` adds the correction of skew and the calibration that `fit` makes.
"""

from sklearn_blr.inference.stream.corrected import CorrectedStream
from sklearn_blr.inference.stream.stream import Stream

__all__ = ["CorrectedStream", "Stream"]
