"""What a fit takes of a GPU's memory, and of the host's pinned memory."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from sklearn_blr import priors
from sklearn_blr.backend import like, to_host
from tests.backend.parity import assert_on_the_device
from tests.tables import estimator_for, make_table, posterior_gap

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The fit did not converge")]
MB = 2**20


@pytest.fixture
def pinned(gpu):
    """The size in bytes of each request for pinned memory."""
    import cupy

    pool, sizes = cupy.get_default_pinned_memory_pool(), []

    def allocate(size):
        sizes.append(size)
        return pool.malloc(size)

    cupy.cuda.set_pinned_memory_allocator(allocate)
    yield sizes
    cupy.cuda.set_pinned_memory_allocator(pool.malloc)


@pytest.fixture
def pool(gpu):
    """An empty memory pool, which CuPy uses during the test."""
    import cupy

    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        yield pool


def mapped(X, folder):
    np.save(folder / "X.npy", X)
    return np.load(folder / "X.npy", mmap_mode="r")


LAYOUTS = {
    "C": lambda X, _: X,
    "Fortran": lambda X, _: np.asfortranarray(X),
    "rows of Fortran": lambda X, _: np.asfortranarray(X)[3:],
    "strided": lambda X, _: X[::-1, ::2],
    "column": lambda X, _: X.reshape(-1, 2)[:, :1],
    "flat": lambda X, _: X.ravel()[::2],
    "broadcast": lambda X, _: np.broadcast_to(X[0], X.shape),
    "big-endian": lambda X, _: X.astype(">f8"),
    "boolean": lambda X, _: X > 0.5,
    "mapped and read-only": mapped,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_array_is_neither_pinned_nor_copied_whole(gpu, pinned, tmp_path, layout):
    X = LAYOUTS[layout](np.random.default_rng(0).random((100_001, 64)), tmp_path)
    tracemalloc.start()
    try:
        there = gpu.move(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 17 * MB
    assert not pinned
    assert there.dtype == X.dtype.newbyteorder("=")
    assert_array_equal(to_host(there), X)


def test_a_converted_array_is_not_pinned(gpu, pinned):
    values = np.arange(10**6)
    there = like(values, gpu.xp.zeros(1, dtype="float32"))
    assert not pinned
    assert_array_equal(to_host(there), values.astype(np.float32), strict=True)


@pytest.mark.parametrize("limit", [0, 64 * MB], ids=["resident", "by blocks"])
@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_a_fit_pins_only_small_arrays(pinned, pool, container, limit):
    X, y = make_table("regression", 150_000, 36)
    X[:, 0] += 1e4  # A sparse column that is far from zero is centred on the GPU.
    pool.set_limit(limit)
    model = estimator_for("regression", device="cuda").fit(container(X), y)
    assert max(pinned) <= MB
    assert posterior_gap(model, estimator_for("regression").fit(X, y)) < 1e-3


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {}),
        ("softmax", {"solver": "newton"}),
        ("poisson", {"exposure_col": 0}),
        ("regression", {"hidden_layer_sizes": 2, "solver": "gauss_newton"}),
        ("binary", {"hidden_layer_sizes": 2, "solver": "ivon", "batch_size": 512}),
    ],
    ids=str,
)
def test_a_fit_keeps_to_the_limit_of_the_pool(pool, task, parameters, container):
    X, y = make_table(task, 10_000, 100)
    X[:, 0] = 1 + X[:, 0] / 100  # It may serve as exposure.
    model, expected = (
        estimator_for(task, max_iter=2, random_state=0, device=device, **parameters)
        for device in ("cuda", "cpu")
    )
    pool.set_limit(12 * MB)  # X would fit, but not with a scaled copy.
    assert posterior_gap(model.fit(container(X), y), expected.fit(container(X), y)) < 0.05


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {}),
        ("poisson", {}),
        ("binary", {"hidden_layer_sizes": 2, "solver": "gauss_newton"}),
        ("binary", {"hidden_layer_sizes": 2, "solver": "ivon"}),
    ],
    ids=str,
)
def test_predictions_fit_in_the_memory_that_x_leaves(gpu, pool, task, parameters, container):
    X, y = make_table(task, 6000, 100)
    model = estimator_for(task, max_iter=2, random_state=0, **parameters).fit(X[:200], y[:200])
    there = gpu.move(container(X))
    pool.set_limit(pool.used_bytes() + 7 * MB)
    predict = getattr(model, "predict_proba", model.predict)
    ours, theirs = (predict(rows, return_std=True) for rows in (there, X))
    assert_on_the_device(gpu, ours, theirs)


@pytest.mark.parametrize(
    "prior", ["gaussian", priors.Gaussian(["a", "b"] * 3000)], ids=["one", "two"]
)
def test_a_wide_table_without_room_for_a_copy(gpu, pool, prior):
    X, y = make_table("regression", 100, 6000)
    model, expected = (estimator_for("regression", prior=prior, max_iter=3) for _ in range(2))
    pool.set_limit(9 * MB)
    assert_allclose(model.fit(gpu.move(X), y).coef_, expected.fit(X, y).coef_, atol=1e-6)
