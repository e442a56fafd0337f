"""Check a fitted model against its own rows, and compare models, by leaving each row out."""

from sklearn_blr.checking.comparison import compare
from sklearn_blr.checking.diagnosis import Diagnosis, diagnose

__all__ = ["Diagnosis", "compare", "diagnose"]
