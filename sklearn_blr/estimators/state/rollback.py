"""Leave an estimator unchanged if a fit fails."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


@contextmanager
def all_or_nothing(estimator: Any) -> Iterator[None]:
    """Put the estimator's attributes back if the work fails or is interrupted."""
    before = dict(vars(estimator))
    try:
        with np.errstate(all="ignore"):  # Results are checked, and bad steps are rejected.
            yield
    except BaseException:
        estimator.__dict__ = before
        raise
