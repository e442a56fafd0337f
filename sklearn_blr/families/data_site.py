"""What is left of rows once they are gone: their site."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array, Device
from sklearn_blr.families.covariance import SymmetricMatrix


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

    def to(self, device: Device) -> DataSite:
        anchor, linear = device.move(self.anchor), device.move(self.linear)
        return DataSite(anchor, self.loss, linear, self.curvature.to(device))

    def scaled(self, factor: float) -> DataSite:
        loss, linear = factor * self.loss, factor * self.linear
        return DataSite(self.anchor, loss, linear, factor * self.curvature)

    def at(self, weights: Array) -> DataSite:
        """The same loss, anchored there."""
        shift = weights - self.anchor
        change = self.curvature @ shift
        loss = self.loss + float(shift @ (change / 2 - self.linear))
        return DataSite(weights, loss, self.linear - change, self.curvature)
