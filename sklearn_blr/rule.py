"""The Bayesian learning rule (Khan and Rue, 2023).

    new = (1 - rate) * current + rate * target,    target = prior site + data sites

in the natural parameters of a candidate distribution q over the weights. A *site* is minus the
gradient of an expected loss in q's mean parameters, which makes this a natural-gradient step on
the free energy. Every solver in the library moves through `blend` and nothing else.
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
    """Take one step of the rule."""
    return (1 - rate) * current + rate * target
