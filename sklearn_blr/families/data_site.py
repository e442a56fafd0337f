"""A quadratic approximation to the loss of rows that are no longer stored."""

from __future__ import annotations

from dataclasses import dataclass

from sklearn_blr.backend import Array, Device
from sklearn_blr.families.covariance import SymmetricMatrix


@dataclass(frozen=True)
class DataSite:
    """The data's part of q's natural parameters, for a noise precision and a temperature of 1.

    With ``d = weights - anchor``, the rows' loss is ``loss - linear @ d + d @ curvature @ d / 2``.
    That is exact for a squared loss with a full covariance, and otherwise an approximation.
    """

    anchor: Array
    loss: float
    linear: Array
    curvature: SymmetricMatrix

    def to(self, device: Device) -> DataSite:
        anchor, linear = device.move(self.anchor), device.move(self.linear)
        return DataSite(anchor, self.loss, linear, self.curvature.to(device))

    def scaled(self, factor: float) -> DataSite:
        """Return the site with its loss multiplied by `factor`."""
        loss, linear = factor * self.loss, factor * self.linear
        return DataSite(self.anchor, loss, linear, factor * self.curvature)

    def at(self, weights: Array) -> DataSite:
        """Return the same quadratic, expanded around `weights` as its anchor."""
        shift = weights - self.anchor
        change = self.curvature @ shift
        loss = self.loss + float(shift @ (change / 2 - self.linear))
        return DataSite(weights, loss, self.linear - change, self.curvature)
