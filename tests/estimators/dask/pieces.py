"""Tables cut into partitions, and a comparison of their fit with the same fit in memory."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.base import clone

from tests.tables import posterior_gap

# Of 120 rows: uneven, with empty partitions at both ends and a single row.
AWKWARD = (0, 70, 1, 0, 49, 0)


def cut(values, lengths=(45, 75)):
    if values is None:
        return None
    return da.from_array(values, chunks=(lengths, *values.shape[1:]), asarray=False)


def of_unknown_length(array):
    return array.map_blocks(
        lambda block: block, chunks=((np.nan,) * array.numblocks[0], *array.chunks[1:])
    )


def frame_of(X, **columns):
    return pd.DataFrame(X).add_prefix("x").assign(**columns)


def cut_frame(frame, lengths=(45, 75)):
    bounds = np.cumsum([0, *lengths])
    return dd.from_map(lambda i: frame.iloc[bounds[i] : bounds[i + 1]], range(len(lengths)))


class Watched:
    """A Dask `array` that counts how often its partitions are read, in this process."""

    def __init__(self, values, lengths=(45, 75)):
        reads = self.reads = []

        def read(block):
            reads.append(len(block))
            return block

        self.array = cut(values, lengths).map_blocks(read, meta=values[:0], name=f"read-{id(self)}")

    @property
    def n_passes(self):
        return sum(self.reads) / self.array.shape[0]


def assert_same_posterior(model, reference):
    assert model.converged_
    assert getattr(model, "covariance_type_", None) == getattr(reference, "covariance_type_", None)
    assert posterior_gap(model, reference) < 0.01


def fit_both(model, X, y, weight=None, lengths=(45, 75)):
    """The fits of the partitions and of the whole table, which must agree."""
    ours = clone(model).fit(*(cut(part, lengths) for part in (X, y, weight)))
    theirs = clone(model).fit(X, y, weight)
    assert_same_posterior(ours, theirs)
    return ours, theirs
