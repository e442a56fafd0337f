import os

# Without this, set before SciPy is imported, scikit-learn skips its array-API checks.
os.environ.setdefault("SCIPY_ARRAY_API", "1")

# Parallel workers already fill the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
