"""The Bayesian learning rule (Khan and Rue, 2023).

    new = (1 - rate) * current + rate * target,    target = prior site + data sites

All terms are natural parameters of an approximate posterior q. A *site* is minus the gradient of an
expected loss with respect to q's mean parameters. The update is therefore a natural-gradient step
on the free energy.

Many solvers modify the target or the step, and some parts of a fit do not use the rule at all.
docs/derivations.md lists the modifications, and docs/method.md the other parts.
"""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array


@dataclass(frozen=True, slots=True)
class Natural:
    """Natural parameters, or a site: a tuple of arrays that can be added and scaled."""

    parts: tuple[Array, ...]

    def __add__(self, other: Natural) -> Natural:
        return Natural(tuple(a + b for a, b in zip(self.parts, other.parts, strict=True)))

    def __sub__(self, other: Natural) -> Natural:
        return Natural(tuple(a - b for a, b in zip(self.parts, other.parts, strict=True)))

    def __rmul__(self, factor: float) -> Natural:
        return self if factor == 1 else Natural(tuple(factor * part for part in self.parts))


def blend(current: Natural, target: Natural, rate: float) -> Natural:
    """Return the natural parameters after one step of the rule. A rate of 1 gives the target."""
    return (1 - rate) * current + rate * target
