"""The types from which `schema` builds the saved format.

A type converts between a value in the code and its *plain* form, which is made of builtins and
NumPy arrays. It also checks a plain value that comes from a file. No conversion copies an array.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sklearn_blr.estimators.state.parameters import (
    export_component,
    is_saved_component,
    on_host,
    restore_component,
)


class InvalidState(ValueError):
    """A saved value is missing, has the wrong type, or is out of range."""


class Location(NamedTuple):
    """The keys that lead to a value, and the format in which its file was written."""

    path: str
    format: int

    def child(self, key: object) -> Location:
        return self._replace(path=f"{self.path}.{key}")

    def expect(self, holds: Any, expected: str, value: Any) -> None:
        if not holds:
            raise InvalidState(f"{self.path} must be {expected}; got {reprlib.repr(value)}.")


class SavedType:
    """The base class converts nothing and accepts anything."""

    def write(self, value: Any) -> Any:
        """Return the plain form of a value."""
        return value

    def read(self, plain: Any) -> Any:
        """Reverse `write`."""
        return plain

    def check(self, plain: Any, at: Location) -> None:
        """Raise `InvalidState` unless `plain` is of this type."""


@dataclass(frozen=True)
class Instance(SavedType):
    """An instance of a class, or of one in a union of classes."""

    classes: Any
    description: str

    def check(self, plain: Any, at: Location) -> None:
        at.expect(isinstance(plain, self.classes), self.description, plain)


class NotNone(SavedType):
    """Any value but None."""

    def check(self, plain: Any, at: Location) -> None:
        at.expect(plain is not None, "a value", plain)


@dataclass(frozen=True)
class Numbers(SavedType):
    """A NumPy array with one of these numbers of dimensions. Zero dimensions is any scalar."""

    ndims: tuple[int, ...]
    dtype_kinds: str = "fiu"
    least: float = -math.inf
    finite: bool = True

    def check(self, plain: Any, at: Location) -> None:
        is_numeric = isinstance(plain, np.ndarray | np.generic | int | float)
        array = np.asarray(plain if is_numeric else None)
        ndims = " or ".join(map(str, self.ndims))
        at.expect(
            array.ndim in self.ndims and array.dtype.kind in self.dtype_kinds,
            f"{'integers' if self.dtype_kinds == 'iu' else 'numbers'} with ndim {ndims}",
            plain,
        )
        if self.finite:
            at.expect(np.isfinite(array).all(), "finite", plain)
        if self.least > -math.inf:
            at.expect((array >= self.least).all(), f"at least {self.least}", plain)


@dataclass(frozen=True)
class ArrayLike(SavedType):
    """Numbers as a user may give them: a scalar, nested lists, an array or a pandas object."""

    finite: bool = True

    def check(self, plain: Any, at: Location) -> None:
        try:
            array = None if plain is None or isinstance(plain, str) else np.asarray(plain, float)
        except (TypeError, ValueError):
            array = None
        is_valid = array is not None and (not self.finite or np.isfinite(array).all())
        at.expect(is_valid, "finite numbers" if self.finite else "numbers", plain)


@dataclass(frozen=True)
class Labels(SavedType):
    """A one-dimensional array of any dtype. If it holds objects, each is an `item`."""

    item: SavedType

    def check(self, plain: Any, at: Location) -> None:
        array = np.asarray(plain)
        at.expect(array.ndim == 1, "a one-dimensional array", plain)
        for index, label in enumerate(array if array.dtype.hasobject else ()):
            self.item.check(label, at.child(index))


@dataclass(frozen=True)
class Nullable(SavedType):
    """None, or a value of the `inner` type."""

    inner: SavedType

    def write(self, value: Any) -> Any:
        return None if value is None else self.inner.write(value)

    def read(self, plain: Any) -> Any:
        return None if plain is None else self.inner.read(plain)

    def check(self, plain: Any, at: Location) -> None:
        if plain is not None:
            self.inner.check(plain, at)


@dataclass(frozen=True)
class Either(SavedType):
    """A value of the type `then` if it is an instance of `when`, and else of the type `otherwise`.

    Both types must be saved as they are, because this one converts nothing.
    """

    when: Any
    then: SavedType
    otherwise: SavedType

    def check(self, plain: Any, at: Location) -> None:
        (self.then if isinstance(plain, self.when) else self.otherwise).check(plain, at)


@dataclass(frozen=True)
class SequenceOf(SavedType):
    """A list or a tuple of any length."""

    container: Any
    item: SavedType

    def write(self, value: Any) -> Any:
        return self.container(map(self.item.write, value))

    def read(self, plain: Any) -> Any:
        return self.container(map(self.item.read, plain))

    def check(self, plain: Any, at: Location) -> None:
        at.expect(isinstance(plain, self.container), f"a {self.container.__name__}", plain)
        for index, item in enumerate(plain):
            self.item.check(item, at.child(index))


@dataclass(frozen=True)
class DictOf(SavedType):
    """A dict whose keys depend on the model, such as the labels of groups. It is saved as it is."""

    key: SavedType
    item: SavedType

    def check(self, plain: Any, at: Location) -> None:
        at.expect(isinstance(plain, dict), "a dict", plain)
        for key, item in plain.items():
            self.key.check(key, at.child("key"))
            self.item.check(item, at.child(key))


class Positional(SavedType):
    """A tuple of fixed length, saved as it is. The items' names appear only in messages."""

    def __init__(self, **items: SavedType) -> None:
        self.items = items

    def check(self, plain: Any, at: Location) -> None:
        is_whole = isinstance(plain, tuple) and len(plain) == len(self.items)
        at.expect(is_whole, f"a tuple ({', '.join(self.items)})", plain)
        for (name, kind), item in zip(self.items.items(), plain, strict=True):
            kind.check(item, at.child(name))


@dataclass(frozen=True)
class DenseOrSparse(SavedType):
    """A dense matrix, or a CSR matrix that is saved as ``((data, indices, indptr), shape)``."""

    dense: SavedType
    csr: SavedType

    def write(self, value: Any) -> Any:
        if sparse.issparse(value):
            value = value.tocsr()
            return (value.data, value.indices, value.indptr), value.shape
        return value

    def read(self, plain: Any) -> Any:
        return csr_matrix(*plain) if isinstance(plain, tuple) else plain

    def check(self, plain: Any, at: Location) -> None:
        (self.csr if isinstance(plain, tuple) else self.dense).check(plain, at)


def csr_matrix(entries: tuple[Any, ...], shape: tuple[int, int]) -> Any:
    """Build a CSR matrix and check its indices, which SciPy's products trust."""
    matrix = sparse.csr_array(entries, shape)
    matrix.check_format()
    # SciPy's own check skips a matrix that seems to be empty.
    if np.any(matrix.indptr[:-1] > matrix.indptr[1:]):
        raise InvalidState("The row pointers of a sparse matrix must not decrease.")
    return matrix


class Key(NamedTuple):
    """One row of the schema.

    `saved` is the key in the file, and never changes. `attribute` is the name in the code.
    A file must have the key if its format is `required_from` or later; None means that none must.
    """

    saved: str
    attribute: str
    type: SavedType
    required_from: int | None = 1

    def check(self, plain: dict[str, Any], at: Location) -> None:
        """Check this key of the dict `plain`."""
        if self.saved in plain:
            self.type.check(plain[self.saved], at.child(self.saved))
        elif self.required_from is not None and at.format >= self.required_from:
            raise InvalidState(f"{at.child(self.saved).path} is missing.")


class Record(SavedType):
    """An object that is saved as a dict. `build` takes its attributes as keyword arguments."""

    def __init__(self, build: Callable[..., Any], *keys: Key) -> None:
        self.build, self.keys = build, keys

    def write(self, value: Any) -> Any:
        get = dict.__getitem__ if isinstance(value, dict) else getattr
        return {key.saved: key.type.write(get(value, key.attribute)) for key in self.keys}

    def read(self, plain: Any) -> Any:
        present = (key for key in self.keys if key.required_from or key.saved in plain)
        return self.build(**{key.attribute: key.type.read(plain[key.saved]) for key in present})

    def check(self, plain: Any, at: Location) -> None:
        at.expect(isinstance(plain, dict), "a dict", plain)
        for key in self.keys:
            key.check(plain, at)


@dataclass(frozen=True)
class RecordOr(SavedType):
    """An object of the class that `record` builds, or else one that is not saved as a dict."""

    record: Record
    otherwise: SavedType

    def write(self, value: Any) -> Any:
        return (self.record if type(value) is self.record.build else self.otherwise).write(value)

    def read(self, plain: Any) -> Any:
        return (self.record if isinstance(plain, dict) else self.otherwise).read(plain)

    def check(self, plain: Any, at: Location) -> None:
        (self.record if isinstance(plain, dict) else self.otherwise).check(plain, at)


@dataclass(frozen=True)
class OneOf(SavedType):
    """An object of one of several classes. The further key "kind" says which record it is."""

    records: Mapping[str, Record]

    def write(self, value: Any) -> Any:
        kind = next(kind for kind, record in self.records.items() if type(value) is record.build)
        return self.records[kind].write(value) | {"kind": kind}

    def read(self, plain: Any) -> Any:
        return self.records[plain["kind"]].read(plain)

    def check(self, plain: Any, at: Location) -> None:
        is_known = isinstance(plain, dict) and plain.get("kind") in tuple(self.records)
        at.expect(is_known, f"a dict whose kind is one of {list(self.records)}", plain)
        self.records[plain["kind"]].check(plain, at)


@dataclass(frozen=True)
class Parameter(SavedType):
    """A value that the user gave. It may be invalid, so only `check` relies on its type."""

    inner: SavedType

    def write(self, value: Any) -> Any:
        return export_component(on_host(value))

    def read(self, plain: Any) -> Any:
        return restore_component(plain)

    def check(self, plain: Any, at: Location) -> None:
        self.inner.check(plain, at)


@dataclass(frozen=True)
class Component(SavedType):
    """The saved form of a likelihood, prior or solver object. `keys` has each one's parameters."""

    keys: Mapping[str, tuple[Key, ...]]

    def check(self, plain: Any, at: Location) -> None:
        at.expect(is_saved_component(plain), "a likelihood, a prior, a solver or a term", plain)
        name, parameters = plain["component"], plain["parameters"]
        at.child("component").expect(isinstance(name, str), "a string", name)
        Record(dict, *self.keys.get(name, ())).check(parameters, at.child("parameters"))


@dataclass(frozen=True)
class Attributes(SavedType):
    """An estimator's ``__dict__``. An attribute without a key is the user's, and is saved as it is.

    The `learnt` keys are required only of a fitted estimator. It counts as fitted if it has any of
    the keys in `fitted_if`.
    """

    parameters: tuple[Key, ...]
    learnt: tuple[Key, ...]
    fitted_if: tuple[str, ...]
    derived: frozenset[str] = frozenset()  # attributes that are rebuilt, and so not saved

    def write(self, value: Any) -> Any:
        keys = {key.attribute: key for key in (*self.parameters, *self.learnt)}
        plain = {}
        for name, item in value.items():
            if name in keys:
                plain[keys[name].saved] = keys[name].type.write(item)
            elif name not in self.derived:
                plain[name] = export_component(item)
        return plain

    def read(self, plain: Any) -> Any:
        keys = {key.saved: key for key in (*self.parameters, *self.learnt)}
        attributes = {}
        for name, item in plain.items():
            if name in keys:
                attributes[keys[name].attribute] = keys[name].type.read(item)
            else:
                attributes[name] = restore_component(item)
        return attributes

    def is_fitted(self, plain: dict[str, Any]) -> bool:
        return any(name in plain for name in self.fitted_if)

    def check(self, plain: Any, at: Location) -> None:
        at.expect(isinstance(plain, dict), "a dict", plain)
        for key in (*self.parameters, *(self.learnt if self.is_fitted(plain) else ())):
            key.check(plain, at)


@dataclass(frozen=True)
class Converted(SavedType):
    """An object that is saved as the `inner` type, which has another form than the code's."""

    inner: SavedType
    to_saved: Callable[[Any], Any]
    from_saved: Callable[[Any], Any]

    def write(self, value: Any) -> Any:
        return self.inner.write(self.to_saved(value))

    def read(self, plain: Any) -> Any:
        return self.from_saved(self.inner.read(plain))

    def check(self, plain: Any, at: Location) -> None:
        self.inner.check(plain, at)


def require(is_consistent: Any) -> None:
    if not is_consistent:
        raise InvalidState("The saved arrays do not describe one model.")
