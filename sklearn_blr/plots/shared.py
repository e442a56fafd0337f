"""What the displays have in common: axes, literal text, and checks."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sklearn_blr.sources.dask import is_dask

# Names come from users' data, where a dollar or a backslash is no markup.
LITERAL = {"parse_math": False, "usetex": False}


def axes(ax: Any, height: float | None = None) -> Any:
    """`ax`, or those of a new figure that is `height` inches high."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Drawing needs matplotlib. Install the plots extra: pip install 'sklearn-blr[plots]'."
        ) from error
    width, usual = plt.rcParams["figure.figsize"]
    return plt.subplots(figsize=(width, height or usual), layout="constrained")[1]


def add_legend(ax: Any, entries: Iterable[tuple[str, Any]], **options: Any) -> None:
    """Add ``(label, artist)`` pairs to the legend, so that displays can share their axes."""
    handles = {}
    if (old := ax.get_legend()) is not None:
        handles = {t.get_text(): h for t, h in zip(old.texts, old.legend_handles, strict=True)}
    for label, artist in entries:
        artist.set_label(label)
        handles[label] = artist
    if handles:
        # The labels go in afterwards, as matplotlib may drop those that start with an underscore.
        legend = ax.legend(list(handles.values()), [""] * len(handles), **options)
        for text, label in zip(legend.texts, handles, strict=True):
            text.set(text=label, **LITERAL)


def joined(*parts: Any) -> str:
    """One label from the parts that are not None."""
    return ", ".join(str(part) for part in parts if part is not None)


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def check_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def refuse_dask(X: Any) -> None:
    if is_dask(X):
        raise TypeError("A display needs its rows in memory. Call compute() on a sample of them.")


def final_estimator(model: Any) -> Any:
    """The fitted estimator inside any wrappers. Unlike in `reach`, it may be of any class."""
    if isinstance(model, FrozenEstimator):
        return final_estimator(model.estimator)
    if isinstance(model, Pipeline):
        return final_estimator(model[-1])
    check_is_fitted(model)
    if isinstance(model, TransformedTargetRegressor):
        return final_estimator(model.regressor_)
    return final_estimator(model.best_estimator_) if hasattr(model, "best_estimator_") else model
