"""Training rows. A source adds things up over its rows and knows no statistics."""

from sklearn_blr.data.memory import Rows
from sklearn_blr.data.source import Batch, BlockHint, Source

__all__ = ["Batch", "BlockHint", "Rows", "Source"]
