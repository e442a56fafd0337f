"""A fit's record and a stream as builtins and NumPy arrays, and back."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from scipy import sparse

from sklearn_blr.fitting.fitted import Fitted, Narrowed, Switches
from sklearn_blr.fitting.problem import Past
from sklearn_blr.models.activations import ACTIVATIONS
from sklearn_blr.models.columns import ColumnStatistics
from sklearn_blr.models.quadratic import DataSite
from sklearn_blr.models.scaling import Scaling
from sklearn_blr.models.span import Span
from sklearn_blr.sources import Rows
from sklearn_blr.streaming import Stream
from sklearn_blr.streaming.filtering import Belief


def as_plain(value: Any) -> Any:
    # `dataclasses.asdict` would copy every array.
    if is_dataclass(value):
        return {field.name: as_plain(getattr(value, field.name)) for field in fields(value)}
    if sparse.issparse(value):
        return (value.data, value.indices, value.indptr), value.shape
    return tuple(map(as_plain, value)) if isinstance(value, tuple) else value


def restore_scaling(plain: dict[str, Any]) -> Scaling:
    target = plain["target"] and ColumnStatistics(**plain["target"])
    return Scaling(ColumnStatistics(**plain["columns"]), target, plain["intercept"])


def restore_record(plain: dict[str, Any]) -> Fitted:
    narrowed = plain["narrowed"]
    parts: dict[str, Any] = {
        "scaling": restore_scaling(plain["scaling"]),
        "data_site": plain["data_site"] and DataSite(**plain["data_site"]),
        "switches": plain["switches"] and Switches(**plain["switches"]),
        "narrowed": narrowed and Narrowed(**(narrowed | {"span": Span(**narrowed["span"])})),
    }
    return Fitted(**(plain | parts))


def _sparse(entries: tuple[Any, ...], shape: tuple[int, int]) -> Any:
    """SciPy's products trust the indices, and its own check skips a matrix that seems empty."""
    matrix = sparse.csr_array(entries, shape)
    matrix.check_format()
    require(np.all(matrix.indptr[:-1] <= matrix.indptr[1:]))
    return matrix


def _rows(plain: dict[str, Any]) -> Rows:
    if isinstance(X := plain["X"], tuple):
        X = _sparse(*X)
    return Rows(**(plain | {"X": X}))


def restore_stream(plain: dict[str, Any]) -> Stream:
    if (past := plain["past"]) is not None:
        own = {"site": DataSite(**past["site"]), "scaling": restore_scaling(past["scaling"])}
        past = Past(**(past | own))
    parts: dict[str, Any] = {
        "past": past,
        "recent": tuple(map(_rows, plain["recent"])),
        "fitted": plain["fitted"] and restore_record(plain["fitted"]),
        "belief": plain["belief"] and Belief(**plain["belief"]),
    }
    return Stream(**(plain | parts))


def require(is_consistent: Any) -> None:
    if not is_consistent:
        raise ValueError("The saved arrays do not describe one model.")


def _check_vectors(size: int, *vectors: Any) -> None:
    require(all(vector is None or vector.shape == (size,) for vector in vectors))


def _check_blocks(size: int, blocks: Any) -> None:
    """Square blocks along a diagonal of this size, or the diagonal alone."""
    width = blocks.shape[-1]
    require(blocks.shape in ((size,), (size / width, width, width)))


def _check_site(size: int, site: DataSite) -> None:
    _check_vectors(size, site.anchor, site.linear)
    _check_blocks(size, site.curvature)


def _check_scaling(scaling: Scaling, n_features: int) -> None:
    _check_vectors(n_features, *as_plain(scaling.columns).values())
    if scaling.target is not None:
        _check_vectors(1, *as_plain(scaling.target).values())


def _check_span(span: Span, width: int) -> None:
    n_rows, _ = span.loadings.shape
    _check_vectors(width, span.prior_std)
    if isinstance(span.stored, tuple):
        *entries, factor, offset = span.stored
        require(factor.ndim == 1 and factor.size <= width and offset.shape == (width,))
        _sparse(tuple(entries), (n_rows, factor.size))
    else:
        require(span.stored.shape == (n_rows, width))


def check_shapes(fitted: Fitted, estimator: Any) -> None:
    _check_scaling(fitted.scaling, estimator._n_features)
    outputs = (fitted.n_classes - 1, fitted.n_classes) if fitted.n_classes > 2 else (1,)
    require(
        fitted.n_outputs in ((2,) if fitted.likelihood == "heteroscedastic" else outputs)
        and fitted.activation in ACTIVATIONS
        and len(getattr(estimator, "classes_", ())) == fitted.n_classes
        and estimator._exposure_index in (None, *range(estimator.n_features_in_))
    )
    width, size = fitted.scaling.design.width, fitted.network.n_weights
    _check_vectors(size, fitted.mean, fitted.prior_center, fitted.tangent)
    _check_vectors(size if fitted.hidden_layer_sizes else width, fitted.prior_precisions)
    if (switches := fitted.switches) is not None:
        _check_vectors(size, switches.on, switches.off, switches.index)
    if fitted.narrowed is not None:
        _check_span(fitted.narrowed.span, width)
        size = fitted.narrowed.mean.size
    _check_blocks(size, fitted.root)
    if fitted.data_site is not None:
        _check_site(size, fitted.data_site)
    require(np.isfinite(fitted.mean).all() and np.isfinite(fitted.root).all())


def check_stream(stream: Stream, estimator: Any) -> None:
    for rows in stream.recent:
        require(rows.X.shape[1:] == (estimator._n_features,))
        _check_vectors(rows.n_rows, rows.y, rows.weight, rows.offset)
    if (past := stream.past) is not None:
        _check_scaling(past.scaling, estimator._n_features)
        _check_site(past.site.anchor.size, past.site)
    if (fitted := stream.fitted) is not None:
        check_shapes(fitted, estimator)
        if stream.belief is not None:
            _check_vectors(fitted.mean.size, stream.belief.mean)
            _check_blocks(fitted.mean.size, stream.belief.precision)
