"""Assembles a fit from checked settings and rows. Knows nothing of scikit-learn's conventions."""
