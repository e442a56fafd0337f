"""The public classes that name a term and hold its parameters."""

from __future__ import annotations

from typing import Any

from sklearn.base import BaseEstimator


class Linear(BaseEstimator):
    """Weights that are not shrunk, or that have a normal prior which you give.

    Parameters
    ----------
    columns : name or index, or a list of them
        A categorical column gets a weight for each level but the first, which it is compared with.
    mean : float, or one for each weight, default=0.0
    std : float, one for each weight, or None, default=None
        The prior's mean and standard deviation, for one unit of the column. They are in the units
        of the model's output: those of y, of its log, or of a logit. `None` does not shrink.
    """

    def __init__(self, columns: Any, mean: Any = 0.0, std: Any = None) -> None:
        self.columns = columns
        self.mean = mean
        self.std = std


class Group(BaseEstimator):
    """A random intercept for each level of a column, and optionally random slopes.

    Parameters
    ----------
    column : name or index, or a tuple of them
        A tuple has a level for each combination that occurs, which nests one column in another.
    slopes : name or index, or a list of them, default=()
        Columns whose slopes vary by level. Each is also `Linear`, unless another term names it.
    correlated : bool, default=True
        Whether to learn the correlations between a level's intercept and its slopes.
    levels : list or None, default=None
        Levels to include even if the rows lack them, as the first batch of a stream may.
    """

    def __init__(
        self, column: Any, slopes: Any = (), correlated: bool = True, levels: Any = None
    ) -> None:
        self.column = column
        self.slopes = slopes
        self.correlated = correlated
        self.levels = levels


class Smooth(BaseEstimator):
    """A penalised cubic spline of one column, or a surface over two, whose smoothness is learnt.

    Parameters
    ----------
    columns : name or index, or a pair of them
    n_basis : int, default=20
        The number of knots on each column. It only limits how wiggly the curve can be.
    by : name, index or None, default=None
        A categorical column. Each of its levels gets a curve, which is shrunk towards a shared one.
    period : float or None, default=None
        The curve repeats after this distance, such as 24 for hours. Two columns take a pair.
    bounds : (low, high) or None, default=None
        The range over which the curve may bend, with evenly spaced knots. `None` takes the range
        and the knots from the rows. Two columns take a pair of ranges.
    """

    def __init__(
        self,
        columns: Any,
        n_basis: int = 20,
        by: Any = None,
        period: Any = None,
        bounds: Any = None,
    ) -> None:
        self.columns = columns
        self.n_basis = n_basis
        self.by = by
        self.period = period
        self.bounds = bounds
