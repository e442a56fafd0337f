"""Fit a mixture posterior over a model's weights."""
