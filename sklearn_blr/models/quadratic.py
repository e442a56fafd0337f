"""What is left of rows once they are gone: their site."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sklearn_blr.backend import Array, Place, namespace
from sklearn_blr.backend.linalg import matvec
from sklearn_blr.families import Gaussian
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
    curvature: Array  # (blocks, n, n), or a diagonal

    def to(self, place: Place) -> DataSite:
        anchor, linear, curvature = map(place.move, (self.anchor, self.linear, self.curvature))
        return DataSite(anchor, self.loss, linear, curvature)

    def scaled(self, factor: float) -> DataSite:
        loss, linear, curvature = (factor * v for v in (self.loss, self.linear, self.curvature))
        return DataSite(self.anchor, loss, linear, curvature)

    def product(self, vector: Array) -> Array:
        return (
            self.curvature * vector if self.curvature.ndim == 1 else matvec(self.curvature, vector)
        )

    def at(self, weights: Array) -> DataSite:
        """The same loss, anchored there."""
        shift = weights - self.anchor
        change = self.product(shift)
        loss = self.loss + float(shift @ (change / 2 - self.linear))
        return DataSite(weights, loss, self.linear - change, self.curvature)

    def added_to(self, evidence: Evidence, q: Gaussian, *, at_mean: bool) -> Evidence:
        xp, here, other = namespace(q.mean), self.at(q.mean), evidence.curvature_product
        spread_loss = 0.0
        if not at_mean:
            spread = q.variance if q.root.ndim == 1 else q.root @ q.root.mT
            spread_loss = float(xp.sum(self.curvature * spread)) / 2
        return replace(
            evidence,
            site=evidence.site + Natural((here.linear, self.curvature)),
            loss=evidence.loss + here.loss + spread_loss,
            spread_loss=evidence.spread_loss + spread_loss,
            rounding=evidence.rounding + 1e-14 * abs(self.loss),
            curvature_product=other and (lambda vector: other(vector) + self.product(vector)),
        )
