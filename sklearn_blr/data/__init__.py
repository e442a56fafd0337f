"""The training rows, in memory or on Dask: sums over them, and the scaling of their columns."""

from sklearn_blr.data.memory import Rows
from sklearn_blr.data.source import Batch, BlockHint, Source

__all__ = ["Batch", "BlockHint", "Rows", "Source"]
