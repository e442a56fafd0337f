"""Training rows. A source adds things up over its rows and knows no statistics."""

from sklearn_blr.sources.base import Batch, Source, Work
from sklearn_blr.sources.memory import Rows

__all__ = ["Batch", "Rows", "Source", "Work"]
