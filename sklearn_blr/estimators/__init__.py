"""The scikit-learn estimators: they validate, assemble the parts and publish the result."""
