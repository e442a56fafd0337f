import pytest

from sklearn_blr.inference.integration import method


@pytest.fixture(autouse=True)
def without_corrections(request, monkeypatch):
    """Compare Dask's own sums with those in memory, which the chains' Monte Carlo error would hide.

    A test with the mark `own_chains` gets the corrections.
    """
    if not request.node.get_closest_marker("own_chains"):
        monkeypatch.setattr(method, "_may_read_rows", lambda problem: False)
