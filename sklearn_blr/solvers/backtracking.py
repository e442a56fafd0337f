"""Backtracking: try ever shorter steps until one is valid and acceptable."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from sklearn_blr.families import InvalidCandidate

Trial = TypeVar("Trial")
State = TypeVar("State")


def backtrack(
    trials: Iterable[Trial], attempt: Callable[[Trial], State | None]
) -> tuple[State, int] | None:
    """Return the result of the first trial that is accepted, and how many were rejected before it.

    `attempt` takes the step. It rejects a trial by returning None or raising `InvalidCandidate`.
    """
    for n_rejected, trial in enumerate(trials):
        try:
            if (state := attempt(trial)) is not None:
                return state, n_rejected
        except InvalidCandidate:
            continue
    return None


def halved_rates(rate: float, least: float) -> Iterator[float]:
    """Yield `rate`, half of it, a quarter and so on, for as long as that exceeds `least`."""
    while rate > least:
        yield rate
        rate /= 2
