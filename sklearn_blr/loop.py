"""One step of the rule on an approximate posterior, and a loop that repeats any update."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar

from sklearn_blr import rule
from sklearn_blr.families import Family
from sklearn_blr.rule import Natural

Q = TypeVar("Q", bound=Family)
S = TypeVar("S")


class Progress(NamedTuple):
    """Where an iteration stands after an update."""

    value: float  # of the objective
    change: float  # the estimated distance to the solution, usually in posterior sds
    converged: bool


Report: TypeAlias = Callable[[Progress], None]


def silent(progress: Progress) -> None:
    """Ignore the progress. This is the `Report` of a fit that is not verbose."""


def step(q: Q, target: Natural, rate: float, read: Callable[[Natural], Q] | None = None) -> Q:
    """Return q after one step of the rule towards `target`.

    `read` turns the blended natural parameters into a distribution, in place of ``q.with_natural``.
    A solver passes it to compute the shift of the mean in another way, for example with damping or
    clipping. The step is then a modification of the rule.
    """
    return (read or q.with_natural)(rule.blend(q.natural(), target, rate))


def run(
    state: S,
    update: Callable[[S], S | None],
    measure: Callable[[S], Progress],
    max_updates: int,
    report: Report,
) -> tuple[S, Progress, list[float]]:
    """Repeat `update` until the state converges, or for `max_updates` updates.

    `update` need not be a step of the rule. It returns None if it can make no progress, which also
    ends the loop. Return the last state, its progress, and the objective after each update.
    """
    progress = measure(state)
    curve: list[float] = []
    while not progress.converged and len(curve) < max_updates:
        if (following := update(state)) is None:
            break
        state = following
        progress = measure(state)
        curve.append(progress.value)
        report(progress)
    return state, progress, curve
