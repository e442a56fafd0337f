"""What the rule needs of an approximate posterior."""

from __future__ import annotations

from typing import Protocol, Self

from sklearn_blr.rule import Natural


class InvalidCandidate(ArithmeticError):
    """No valid approximate posterior has these natural parameters, or its loss is not finite.

    Usually the step that produced them was too long, and the solver tries a shorter one.
    """


class Family(Protocol):
    """An immutable distribution from an exponential family."""

    def natural(self) -> Natural:
        """Return the natural parameters."""

    def with_natural(self, value: Natural) -> Self:
        """Return the distribution with these natural parameters, or raise `InvalidCandidate`."""
