import gc
import inspect
import os

import pytest

# Without this, set before SciPy is imported, scikit-learn skips its array-API checks.
os.environ.setdefault("SCIPY_ARRAY_API", "1")

# Parallel workers already fill the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # The modules and the tests live to the end, so the garbage collector need not scan them again.
    gc.freeze()


@pytest.fixture(autouse=True)
def shared_chains(request):
    """Let a test use the draws of an earlier one, unless it may change or watch the chains."""
    from sklearn_blr.inference.integration import method
    from tests.shared_chains import SharedChains

    shared = SharedChains()
    may_patch = "monkeypatch" in inspect.signature(request.function).parameters
    with pytest.MonkeyPatch.context() as patch:
        if not (may_patch or request.node.get_closest_marker("own_chains")):
            patch.setattr(method, "sampled_posterior", shared)
        yield shared
