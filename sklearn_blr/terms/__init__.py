"""Terms: the parts of a linear model that get columns and a Gaussian prior of their own."""

from sklearn_blr.terms.parameters import Group, Linear, Smooth

__all__ = ["Group", "Linear", "Smooth"]
