"""The scikit-learn estimators: they validate input, run a fit and set fitted attributes."""
