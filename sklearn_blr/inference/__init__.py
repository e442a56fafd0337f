"""Plan a fit, initialise it, learn its hyperparameters, and continue it on more rows.

This package takes validated settings and rows. Scikit-learn's conventions belong to `estimators`.
"""
