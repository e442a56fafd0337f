import os

# Without this, set before SciPy is imported, scikit-learn skips its array-API checks.
os.environ.setdefault("SCIPY_ARRAY_API", "1")
