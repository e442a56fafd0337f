"""The training rows, in memory or on Dask: sums over them, and the scaling of their columns."""

from sklearn_blr.data.source import Batch, BlockHint, Rows, Source

__all__ = ["Batch", "BlockHint", "Rows", "Source"]
