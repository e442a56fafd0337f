"""Training rows. A source adds things up over its rows and knows no statistics."""

from sklearn_blr.sources.memory import Batch, Rows

__all__ = ["Batch", "Rows"]
