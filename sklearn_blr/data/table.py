"""Read single columns of a frame or an array, as numbers or as the labels of categories."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from sklearn_blr.backend import Array, to_host
from sklearn_blr.backend.checks import refuse_masked
from sklearn_blr.data.frames import check_column_types, is_frame


def plain_label(value: Any) -> Any:
    """Return a category's label as a string, a number or None, which any file can hold.

    A missing value becomes None. A whole number becomes an integer, because a frame turns integers
    into floats as soon as one of them is missing.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return value if value is None or type(value) in (bool, int) else str(value)


def label_order(label: Any) -> Any:
    """Return a key that sorts numbers first, then text, and a missing label last."""
    if isinstance(label, tuple):
        return tuple(map(label_order, label))
    return (2, 0) if label is None else (isinstance(label, str), label)


class Table(ABC):
    """Rows on the host, whose columns are known by their positions."""

    @staticmethod
    def of(X: Any) -> Table:
        return _Frame(X) if is_frame(X) else _Matrix(X)

    shape: tuple[int, int]
    is_sparse = False

    @abstractmethod
    def is_categorical(self, column: int) -> bool:
        """Return whether the column's type says that it holds categories."""

    @abstractmethod
    def numbers(self, columns: Sequence[int]) -> Array:
        """Return these columns in float64, dense or as CSR. Raise unless they hold numbers."""

    @abstractmethod
    def _values(self, column: int) -> list[Any]:
        """Return the column as Python objects."""

    def declared_labels(self, column: int) -> list[Any]:
        """Return the labels that the column's type lists, in their order. Most types list none."""
        return []

    def levels(self, column: int) -> list[Any]:
        """Return the labels that occur in a column, in their declared order or else sorted."""
        present = set(self.labels([column])[1])
        declared = [label for label in self.declared_labels(column) if label in present]
        return declared + sorted(present.difference(declared), key=label_order)

    def vector(self, column: int) -> Array:
        """Return one column of numbers, of shape (n,)."""
        values = self.numbers([column])
        return (values.toarray() if sparse.issparse(values) else values)[:, 0]

    def labels(self, columns: Sequence[int]) -> tuple[Array, list[Any]]:
        """Return each row's position (n,) in a list of labels, and that list.

        The label of several columns is a tuple. A label may occur more than once in the list.
        """
        by_column = [self._values(column) for column in columns]
        values = by_column[0] if len(columns) == 1 else list(zip(*by_column, strict=True))
        positions = {value: index for index, value in enumerate(dict.fromkeys(values))}
        codes = np.fromiter(map(positions.__getitem__, values), np.intp, len(values))
        if len(columns) == 1:
            return codes, list(map(plain_label, positions))
        return codes, [tuple(map(plain_label, value)) for value in positions]


class _Frame(Table):
    def __init__(self, X: Any) -> None:
        self._frame = nw.from_native(X, eager_only=True)
        self._dtypes = self._frame.schema.dtypes()
        self.shape = self._frame.shape

    def is_categorical(self, column: int) -> bool:
        dtype = self._dtypes[column]
        if dtype.is_numeric():
            return False
        if dtype == nw.Boolean:  # A missing answer makes a third category.
            return bool(self._frame[:, column].null_count())
        if dtype != nw.Object:
            return dtype in (nw.String, nw.Categorical, nw.Enum)
        types = set(map(type, self._values(column)))
        is_answer = type(None) in types and types <= {type(None), bool, np.bool_}
        return is_answer or any(issubclass(each, str) for each in types)

    def numbers(self, columns: Sequence[int]) -> Array:
        part = self._frame[:, list(columns)].to_native()
        check_column_types(part)
        return check_array(part, accept_sparse="csr", dtype=np.float64, ensure_all_finite=False)

    def _values(self, column: int) -> list[Any]:
        series = self._frame[:, column]
        values = series.to_list()
        for row in np.flatnonzero(series.is_null().to_numpy()):
            values[row] = None
        return values

    def declared_labels(self, column: int) -> list[Any]:
        series, dtype = self._frame[:, column], self._dtypes[column]
        # The categories of polars' `Categorical` include those of other columns.
        if dtype == nw.Enum or (dtype == nw.Categorical and series.implementation.is_pandas_like()):
            return list(map(plain_label, series.cat.get_categories().to_list()))
        return []


class _Matrix(Table):
    def __init__(self, X: Any) -> None:
        refuse_masked("X", X)
        X = to_host(X)
        self.is_sparse = sparse.issparse(X)
        if self.is_sparse:
            self._values_2d = sparse.csr_array(X)
        else:  # NumPy would turn the numbers of a list into text, if it also held text.
            self._values_2d = np.asarray(X, dtype=object if isinstance(X, list | tuple) else None)
        self.shape = self._values_2d.shape

    def is_categorical(self, column: int) -> bool:
        if self._values_2d.dtype.kind not in "OUT":
            return False
        return not all(isinstance(value, Real | None) for value in self._values(column))

    def numbers(self, columns: Sequence[int]) -> Array:
        if text := [column for column in columns if self.is_categorical(column)]:
            raise ValueError(f"Column {text[0]} of X is not numeric. Give numbers there.")
        part = self._values_2d[:, list(columns)]
        check_column_types(part)
        return check_array(part, accept_sparse="csr", dtype=np.float64, ensure_all_finite=False)

    def _values(self, column: int) -> list[Any]:
        if self.is_sparse:
            return self.vector(column).tolist()
        return self._values_2d[:, column].tolist()
