"""What the displays have in common: axes, literal text, and checks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sklearn_blr.data.dask import is_dask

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
            "Drawing needs matplotlib. Install it, or this package's 'plots' extra."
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


def refuse_dask(X: Any) -> None:
    if is_dask(X):
        raise TypeError("A display needs its rows in memory. Call compute() on a sample of them.")
