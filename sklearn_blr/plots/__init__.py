"""Displays in scikit-learn's style. Drawing needs matplotlib, which the `plots` extra installs."""

from sklearn_blr.plots.band import PredictiveBandDisplay
from sklearn_blr.plots.calibration import CalibrationDisplay
from sklearn_blr.plots.coefficients import CoefficientDisplay
from sklearn_blr.plots.convergence import ConvergenceDisplay
from sklearn_blr.plots.mixture import MixtureDisplay
from sklearn_blr.plots.term import TermDisplay

__all__ = [
    "CalibrationDisplay",
    "CoefficientDisplay",
    "ConvergenceDisplay",
    "MixtureDisplay",
    "PredictiveBandDisplay",
    "TermDisplay",
]
