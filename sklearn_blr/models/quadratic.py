"""What is left of rows once they are gone: their site."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sklearn_blr.backend import Array, Place
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import SymmetricMatrix
from sklearn_blr.models.base import Evidence
from sklearn_blr.rule import Natural


@dataclass(frozen=True)
class DataSite:
    """The data's natural parameters apart from the prior's, at unit noise and temperature.

    With d = w - anchor, the rows' loss is ``loss - linear @ d + d @ curvature @ d / 2``: exactly
    for a squared loss and a full covariance, else as the rule approximates it.
    """

    anchor: Array
    loss: float
    linear: Array
    curvature: SymmetricMatrix

    def to(self, place: Place) -> DataSite:
        anchor, linear = place.move(self.anchor), place.move(self.linear)
        return DataSite(anchor, self.loss, linear, self.curvature.to(place))

    def scaled(self, factor: float) -> DataSite:
        loss, linear = factor * self.loss, factor * self.linear
        return DataSite(self.anchor, loss, linear, factor * self.curvature)

    def at(self, weights: Array) -> DataSite:
        """The same loss, anchored there."""
        shift = weights - self.anchor
        change = self.curvature @ shift
        loss = self.loss + float(shift @ (change / 2 - self.linear))
        return DataSite(weights, loss, self.linear - change, self.curvature)

    def added_to(self, evidence: Evidence, q: Gaussian, *, at_mean: bool) -> Evidence:
        here, other = self.at(q.mean), evidence.curvature_product
        spread_loss = 0.0 if at_mean else q.covariance.trace_with(self.curvature) / 2
        return replace(
            evidence,
            site=evidence.site + Natural((here.linear, self.curvature)),
            loss=evidence.loss + here.loss + spread_loss,
            spread_loss=evidence.spread_loss + spread_loss,
            rounding=evidence.rounding + 1e-14 * abs(self.loss),
            curvature_product=other and (lambda vector: other(vector) + self.curvature @ vector),
        )
