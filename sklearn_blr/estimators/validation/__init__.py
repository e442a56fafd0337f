"""Check an estimator's parameters and its input, before any long work."""
