"""What the rule needs of a candidate distribution."""

from __future__ import annotations

from typing import Protocol, Self

from sklearn_blr.rule import Natural


class InvalidCandidate(ArithmeticError):
    """The natural parameters describe no distribution, so the step that made them was too long."""


class Family(Protocol):
    """An immutable distribution from an exponential family."""

    def natural(self) -> Natural: ...

    def with_natural(self, value: Natural) -> Self:
        """The member with these natural parameters. Raises `InvalidCandidate` if there is none."""
