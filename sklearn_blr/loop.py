"""The one update and the one loop. Every solver is a choice of their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

from sklearn_blr import rule
from sklearn_blr.families import Family
from sklearn_blr.rule import Natural

Q = TypeVar("Q", bound=Family)
S = TypeVar("S")


class Progress(NamedTuple):
    value: float  # of the objective
    change: float  # still to come, in posterior standard deviations
    converged: bool


Report: TypeAlias = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """The report that shows nothing."""


def step(q: Q, target: Natural, rate: float, read: Callable[[Natural], Q] | None = None) -> Q:
    """Nothing else in the library teaches a candidate anything.

    `read` replaces ``q.with_natural``, for a solver that finds the mean's shift in its own way.
    """
    return (read or q.with_natural)(rule.blend(q.natural(), target, rate))


def run(
    state: S,
    update: Callable[[S], S | None],
    measure: Callable[[S], Progress],
    max_updates: int,
    report: Report,
) -> tuple[S, Progress, list[float]]:
    """Update until the state settles or cannot move. The list is the objective after each."""
    progress, curve = measure(state), list[float]()
    while not progress.converged and len(curve) < max_updates:
        if (following := update(state)) is None:
            break
        state, progress = following, measure(following)
        curve.append(progress.value)
        report(progress)
    return state, progress, curve
