"""How often a fit waits for its device, and how much it sends there at once."""

import sys
from collections import Counter

import array_api_strict
import numpy as np
import pytest
from scipy import sparse

from sklearn_blr import BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.backend import Device, read_back
from sklearn_blr.backend.special import normal_cdf, student_cdf
from sklearn_blr.data import Rows
from tests.tables import (
    LIKELIHOODS,
    MINIBATCH_SOLVERS,
    TASKS,
    Pinball,
    estimator_for,
    make_table,
    posterior_gap,
)

pytestmark = pytest.mark.filterwarnings("ignore:The .* did not converge")

CONVERSIONS = ("__float__", "__int__", "__bool__", "__index__", "__complex__", "__dlpack__")
# On CuPy these read a count or, in array-api-compat's wrappers, index by a mask, which does.
WAITING_FUNCTIONS = ("clip", "sign", "nonzero", "repeat", "unique_values")


def is_on_a_real_device(frame):
    """Whether this is array-api-strict's own work, or a stand-in for a function that CuPy has."""
    if frame.f_globals["__name__"].startswith("array_api_strict"):
        return True
    while frame:
        module = frame.f_globals["__name__"]
        if module == "sklearn_blr.backend.special" and frame.f_locals.get("in_cupy"):
            return True
        if module == "sklearn_blr.backend.device_sparse" and frame.f_code.co_name == "_natively":
            return True
        frame = frame.f_back
    return False


@pytest.fixture
def counts(monkeypatch, strict, limit_blocks):
    """Count the "reads" from the device, and the "passes" over rows that are on it."""
    counts, array = Counter(), type(array_api_strict.asarray(0))

    def count(owner, name, key, applies=lambda *_: True):
        original = getattr(owner, name)

        def counted(*arguments, **keywords):
            if applies(*arguments) and not is_on_a_real_device(sys._getframe(1)):
                counts[key] += 1
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)

    def is_mask(_, key, *value):
        return isinstance(key, array) and key.dtype == array_api_strict.bool

    for name in CONVERSIONS:
        count(array, name, "reads")
    for name in ("__getitem__", "__setitem__"):
        count(array, name, "reads", is_mask)
    for name in WAITING_FUNCTIONS:
        count(array_api_strict, name, "reads")
    for name in ("reduce", "distribution"):
        count(Rows, name, "passes", lambda rows, *_: not rows.device.is_host)
    limit_blocks(16)
    return counts


@pytest.fixture
def uploads(monkeypatch, device):
    """The NumPy arrays that go to the device."""
    asarray, uploads = device.xp.asarray, []

    def upload(values, **keywords):
        if isinstance(values, np.ndarray) and not is_on_a_real_device(sys._getframe(1)):
            uploads.append(values)
        return asarray(values, **keywords)

    monkeypatch.setattr(device.xp, "asarray", upload)
    return uploads


def added(counts, fit, few, many):
    """The reads and the passes that ``fit(many)`` has beyond those of ``fit(few)``."""
    totals = []
    for setting in (few, many):
        counts.clear()
        fit(setting)
        totals.append(np.array([counts["reads"], counts["passes"]]))
    return (totals[1] - totals[0]).tolist()


def table_on(device, task, form="dense"):
    X, y = make_table("quantile" if task == "own" else task, 48, 2)
    if form != "dense":
        X = sparse.csr_array(X * (X > 0) + [0, 1e4 * (form == "far")])
    return device.move(X), y


def added_by_iterations(counts, model, data, few=2, many=4):
    def fit(max_iter):
        assert model.set_params(max_iter=max_iter).fit(*data).n_iter_ == max_iter

    return added(counts, fit, few, many)


def model_for(task, **parameters):
    model = BLRRegressor(Pinball()) if task == "own" else estimator_for(task)
    return model.set_params(random_state=0, **parameters)


def test_the_counter_sees_each_kind_of_read(strict, counts):
    x = strict.move(np.arange(1.0, 4))
    normal_cdf(x * x)
    assert not counts
    float(x[0]), bool(x[0] > 0), x[x > 1], read_back((x, (x, x))), strict.xp.clip(x, 0.0, 1.0)
    assert counts["reads"] == 5
    student_cdf(x, x)
    assert counts["reads"] == 7


@pytest.mark.parametrize(
    ("task", "solver", "form"),
    [
        *((task, "von", "dense") for task in ("binary", "softmax", "probit", "hinge", "poisson")),
        *((task, "newton", "dense") for task in ("binary", "softmax", "probit", "poisson")),
        ("heteroscedastic", "von", "dense"),
        ("binary", "von", "sparse"),
        ("binary", "von", "far"),
    ],
)
def test_a_full_covariance_reads_once_an_iteration(strict, counts, task, solver, form):
    model = model_for(task, solver=solver, learning_rate=0.2, tol=1e-9)
    assert added_by_iterations(counts, model, table_on(strict, task, form)) == [2, 2]


@pytest.mark.parametrize("task", ["binary", "softmax", "poisson"])
def test_a_posterior_on_the_device_uploads_nothing_and_reads_no_matrix(
    monkeypatch, strict, counts, task, posterior_on_device
):
    X, y = make_table(task, 48, 6)
    model, X = model_for(task, tol=1e-9).fit(X, y), strict.move(X)
    sizes, array = [], type(X)
    read, upload = array.__dlpack__, array_api_strict.asarray

    def recorded_read(values, **keywords):
        sizes.append(0 if is_on_a_real_device(sys._getframe(1)) else values.size)
        return read(values, **keywords)

    def recorded_upload(values, **keywords):
        is_real = not is_on_a_real_device(sys._getframe(1))
        counts["uploads"] += is_real and not isinstance(values, array)
        return upload(values, **keywords)

    monkeypatch.setattr(array, "__dlpack__", recorded_read)
    monkeypatch.setattr(array_api_strict, "asarray", recorded_upload)
    n_weights, totals = model._result.model.n_weights, []
    for max_iter in (4, 4, 6):  # The first fit uploads the quadrature's constants.
        counts.clear(), sizes.clear()
        model.set_params(max_iter=max_iter).fit(X, y)
        totals.append(
            [counts["uploads"], sum(n > 3 * n_weights + 1 for n in sizes), counts["reads"]]
        )
    uploads, matrices, reads = np.subtract(totals[2], totals[1])
    assert uploads == matrices == 0
    assert len(sizes) > 0 and reads <= 2 * 7


def test_least_squares_reads_nothing_in_an_iteration(strict, counts):
    model = model_for("regression", learning_rate=0.2)
    assert added_by_iterations(counts, model, table_on(strict, "regression")) == [0, 0]


@pytest.mark.parametrize("n_components", [2, 5])
def test_a_mixture_reads_once_an_iteration(strict, counts, n_components):
    data = table_on(strict, "binary")

    def fit(max_iter):
        options = {"max_iter": max_iter, "learning_rate": 0.2, "tol": 1e-9}
        model = BLRMixtureOptimizer(model_for("binary"), n_components=n_components, **options)
        assert model.fit(*data).n_iter_ == max_iter

    # Two more iterations of the single Gaussian that it starts from, and two of the mixture
    assert added(counts, fit, 2, 4) == [4, 4]


@pytest.mark.parametrize(
    "parameters",
    [{}, {"covariance_type": "diag"}, {"hidden_layer_sizes": 2, "solver": "gauss_newton"}],
    ids=["full", "diag", "network"],
)
@pytest.mark.parametrize("task", [*TASKS, *LIKELIHOODS, "own"])
def test_a_pass_reads_at_most_once(strict, counts, task, parameters):
    model, data = model_for(task, learning_rate=0.5, **parameters), table_on(strict, task)
    reads, passes = added(counts, lambda n: model.set_params(max_iter=n).fit(*data), 1, 3)
    assert reads <= passes
    assert passes or (task == "regression" and not parameters)


def reads_within_epochs(monkeypatch, counts, model, data):
    """After each step of two epochs, the reads since its epoch began."""
    batches, reads = Rows.batches, []

    def watched(*arguments):
        before = counts["reads"]
        for batch in batches(*arguments):
            yield batch
            reads.append(counts["reads"] - before)

    monkeypatch.setattr(Rows, "batches", watched)
    model.set_params(hidden_layer_sizes=2, batch_size=16, max_iter=2).fit(*data)
    return reads


@pytest.mark.parametrize(
    ("task", "solver", "form"),
    [
        *(("binary", solver, "dense") for solver in MINIBATCH_SOLVERS),
        *((task, "vadam", "dense") for task in ("regression", "softmax", *LIKELIHOODS, "own")),
        ("binary", "vogn", "sparse"),
        ("binary", "ivon", "far"),
    ],
)
def test_a_minibatch_step_reads_nothing(monkeypatch, strict, counts, task, solver, form):
    model, data = model_for(task, solver=solver), table_on(strict, task, form)
    assert reads_within_epochs(monkeypatch, counts, model, data) == [0] * 6


@pytest.mark.parametrize("method", ["minimize", "approximate"])
def test_a_search_reads_each_result_once(strict, counts, method):
    def fun(x):
        counts["calls"] += 1
        return (1 if method == "minimize" else -1) * strict.xp.sum((x - 1) ** 2, axis=1)

    search = getattr(BLRMixtureOptimizer(n_components=2, max_iter=3, random_state=0), method)
    search(fun, strict.move(np.zeros(2)), vectorized=True)
    assert counts["calls"] <= counts["reads"] <= counts["calls"] + 1  # and x0


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("regression", {}),
        ("binary", {}),
        ("binary", {"covariance_type": "diag", "max_iter": 2}),
        ("binary", {"batch_size": 512, "max_iter": 1}),
        ("poisson", {"exposure_col": 0}),
        ("student_t", {"max_iter": 2}),
        ("regression", {"hidden_layer_sizes": 2, "solver": "gauss_newton", "max_iter": 4}),
        ("binary", {"hidden_layer_sizes": 2, "solver": "ivon", "batch_size": 512, "max_iter": 2}),
    ],
    ids=str,
)
def test_rows_without_room_go_by_blocks(
    monkeypatch, uploads, limit_blocks, task, parameters, container
):
    X, y = make_table(task, 2048, 6)
    X[np.abs(X) < 0.3], X[:, 0] = 0, np.exp(X[:, 0] / 4)
    expected = model_for(task, **parameters).fit(X, y)
    limit_blocks(512)
    monkeypatch.setattr(Device, "free_bytes", lambda _: X.nbytes / 2)
    model = model_for(task, device="cuda", **parameters).fit(container(X), y)
    sizes = [upload.size for upload in uploads]
    assert max(sizes) <= 512 * 6 < np.count_nonzero(X) / 2 < sum(sizes)
    assert posterior_gap(model, expected) < 1e-4


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_rows_with_room_are_sent_once(uploads, container):
    X, y = make_table("binary", 200, 6)
    model_for("binary", device="cuda", solver="von").fit(container(X), y)
    reals = [upload.size for upload in uploads if upload.dtype.kind == "f"]
    assert [size for size in reals if size > len(y)] == [X.size]
