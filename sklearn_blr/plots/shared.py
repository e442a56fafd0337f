"""Helpers that all displays use, for axes, legends, labels and checks of input."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sklearn_blr.data.dask import is_dask

# These text options turn off markup. Names come from the user's data, and may contain a dollar sign
# or a backslash.
PLAIN_TEXT = {"parse_math": False, "usetex": False}


def get_axes(ax: Any, height: float | None = None) -> Any:
    """Return `ax`, or if it is None, the axes of a new figure that is `height` inches high."""
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Drawing needs matplotlib. Install matplotlib, or this package's 'plots' extra."
        ) from error
    width, default_height = plt.rcParams["figure.figsize"]
    return plt.subplots(figsize=(width, height or default_height), layout="constrained")[1]


def add_legend(ax: Any, entries: Iterable[tuple[str, Any]], **options: Any) -> None:
    """Add ``(label, artist)`` pairs to the legend, so that displays can share their axes."""
    handles = {}
    if (existing := ax.get_legend()) is not None:
        handles = {
            t.get_text(): h for t, h in zip(existing.texts, existing.legend_handles, strict=True)
        }
    for label, artist in entries:
        artist.set_label(label)
        handles[label] = artist
    if handles:
        # The labels are set afterwards, as matplotlib may drop those that start with an underscore.
        legend = ax.legend(list(handles.values()), [""] * len(handles), **options)
        for text, label in zip(legend.texts, handles, strict=True):
            text.set(text=label, **PLAIN_TEXT)


def join_label(*parts: Any) -> str:
    """Join the parts that are not None into one label, with commas."""
    return ", ".join(str(part) for part in parts if part is not None)


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def refuse_dask(X: Any) -> None:
    """Raise a TypeError if X is a Dask collection."""
    if is_dask(X):
        raise TypeError("A display needs its rows in memory. Call compute() on a sample of them.")
