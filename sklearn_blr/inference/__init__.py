"""Plans a fit, initialises it, learns its hyperparameters, and continues it on more rows.

It takes validated options and rows, and knows nothing of scikit-learn's conventions.
"""
