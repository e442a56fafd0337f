"""`load` on files that were cut, corrupted or rewritten, and `save` when it is interrupted."""

import io
import json
import os
import pickle
import tracemalloc
import zipfile
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal

from sklearn_blr import BLRRegressor, load, persistence, save
from tests.tables import make_table

DATA = Path(__file__).parents[2] / "data"
HEADER = "sklearn_blr.json.npy"
KINDS = [
    *(f"format_2/{name}" for name in ("regression", "softmax_block", "bayesbinn")),
    *(f"format_3/{name}" for name in ("counts", "stream", "wide_sparse")),
    *(f"latent_format_3/{name}" for name in ("kalman", "chain", "mixture_vb", "experts")),
    "mixture_format_2/linear",
    *(f"format_4/{name}" for name in ("schur", "rotated", "sorted_stream")),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def assert_refused(path, content, reason=""):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"model\.npz.*truncated, damaged or not a.*{reason}"):
        load(path)


def content_of(kind):
    return (DATA / f"{kind}.npz").read_bytes()


def members_of(kind):
    with zipfile.ZipFile(DATA / f"{kind}.npz") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def claim(shape, descr="<f8"):
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


def header(text):
    return {HEADER: npy(np.frombuffer(text.encode(), np.uint8))}


def written(description):
    """A sound archive, whatever the description holds."""
    arrays = {}
    text = json.dumps(persistence._encode(description, arrays))
    return zipped({f"{name}.npy": npy(array) for name, array in arrays.items()} | header(text))


def described(kind):
    return persistence._describe(load(DATA / f"{kind}.npz"))


def leaves(value, route=()):
    if isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*route, key))
    else:
        yield route, value


def with_leaf(value, route, leaf):
    if not route:
        return leaf
    items = dict(value if isinstance(value, dict) else enumerate(value))
    items[route[0]] = with_leaf(items[route[0]], route[1:], leaf)
    return items if isinstance(value, dict) else tuple(items.values())


def predictions(model):
    X = np.ones((2, model.n_features_in_))
    if hasattr(model, "feature_names_in_"):
        X = pd.DataFrame(X, columns=model.feature_names_in_)
    predict = getattr(model, "predict_proba", model.predict)
    return predict(X, return_std=True) if hasattr(model, "predict_dist") else predict(X)


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_refused(path, kind):
    whole = content_of(kind)
    for size in np.linspace(0, len(whole) - 1, 8, dtype=int):
        assert_refused(path, whole[:size])


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit_is_refused_or_changes_nothing(path, kind):
    whole, rng = content_of(kind), np.random.default_rng(0)
    expected = predictions(load(DATA / f"{kind}.npz"))
    for position in rng.integers(len(whole), size=10):
        content = bytearray(whole)
        content[position] ^= 1 << int(rng.integers(8))
        path.write_bytes(content)
        try:
            model = load(path)
        except ValueError:
            continue
        assert_equal(predictions(model), expected)


def test_a_header_cannot_hide_the_checksum_of_a_large_array(path):
    save(BLRRegressor(prior_precision=np.ones(5000)), path)
    assert_refused(path, path.read_bytes().replace(b"<f8", b"<f4"))


@pytest.mark.parametrize("kind", KINDS)
def test_members_may_be_added_but_not_lost_or_compressed(path, kind):
    members = members_of(kind)
    for lost in (HEADER, "array_0.npy"):
        assert_refused(path, zipped({name: c for name, c in members.items() if name != lost}))
    assert_refused(path, zipped(members, zipfile.ZIP_DEFLATED), "compressed")
    path.write_bytes(zipped(members | {"notes.txt": b"", "array_999.npy": claim((10**12,))}))
    assert_equal(predictions(load(path)), predictions(load(DATA / f"{kind}.npz")))


def test_foreign_files_are_refused(path):
    members = members_of(KINDS[0])
    for content in (b"a,b\n1,2\n", pickle.dumps(BLRRegressor()), npy(np.ones(3))):
        assert_refused(path, content)
    assert_refused(path, zipped({"weights.npy": npy(np.ones(3))}), "not written by")
    assert_refused(path, zipped(members | {"array_0.npy": npy(np.array([print]))}))
    for text in ("", "{", "[" * 10**5, "[]", "3", '{"a": 1, "b": 2}', '{"eval": "1"}', "9" * 10**4):
        assert_refused(path, zipped(members | header(text)))


@pytest.mark.parametrize(
    ("member", "repeats"),
    [
        (claim((10**9,)), 1),
        (claim((2**40, 2**40)), 1),
        (claim((10**6, 0)), 1),
        (claim((10**6,), "|V0"), 1),
        (npy(np.zeros(10**4)), 1000),
    ],
    ids=["long", "overflowing", "empty", "sizeless", "repeated"],
)
def test_a_small_file_cannot_claim_much_memory(path, member, repeats):
    text = json.dumps([{"tuple": {"array": "a"}} if repeats == 1 else {"array": "a"}] * repeats)
    content = zipped({"a.npy": member} | header(text))
    tracemalloc.start()
    try:
        assert_refused(path, content)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", KINDS)
def test_no_wrong_value_gives_a_model_that_predicts_nan(kind):
    description = described(kind)
    for route, value in leaves(description):
        if not isinstance(value, float | np.ndarray) or np.asarray(value).dtype.kind not in "fi":
            continue
        for wrong in (value * np.nan, -value - 1, value * 0, np.asarray(value)[None], "text"):
            results = ()
            with suppress(Exception):  # `load` makes each of them a ValueError.
                results = predictions(persistence._rebuild(with_leaf(description, route, wrong)))
            assert not np.isnan(results).any(), (route, wrong)


@pytest.mark.parametrize(
    ("kind", "route", "change"),
    [
        ("format_2/regression", "format", lambda _: -(10**18)),
        ("format_2/regression", "fit.dtype", lambda _: "U100000000"),
        ("format_2/regression", "fit.record.noise_precision", np.negative),
        ("format_2/regression", "fit.record.noise_dof", lambda _: 1.0),
        ("format_2/regression", "fit.record.root", lambda root: root[0]),
        ("format_2/bayesbinn", "fit.record.switches.index", lambda index: index + 100),
        ("format_3/stream", "stream.fitted.n_classes", lambda _: 10**12),
        ("format_4/sorted_stream", "stream.summary.cells.means", lambda means: means[:, 1:]),
        ("format_4/text_stream", "stream.summary.past.site.curvature.gains", lambda g: g[:, 1:]),
        (
            "format_4/sorted_stream",
            "stream.summary.past.site.linear",
            lambda linear: linear + np.inf,
        ),
        # Each of these two sent SciPy outside its arrays.
        ("format_3/wide_sparse", "fit.record.narrowed.span.stored.4", np.atleast_2d),
        ("format_3/wide_sparse", "fit.record.narrowed.span.stored.2", lambda i: i * (i < i[-1])),
        ("latent_format_3/kalman", "attributes._last.transition", lambda matrix: matrix[1:]),
        ("latent_format_3/chain", "attributes.transmat_", np.negative),
        ("latent_format_3/mixture_vb", "attributes._candidate.0", lambda counts: -counts),
        ("latent_format_3/experts", "attributes.expert_losses_", lambda losses: losses * np.nan),
        ("mixture_format_2/linear", "attributes.weights_", lambda weights: weights * np.nan),
    ],
)
def test_a_wrong_value_is_refused_on_loading(path, kind, route, change):
    description = described(kind)
    route = ("state", *(int(key) if key.isdigit() else key for key in route.split(".")))
    wrong = change(reduce(getitem, route, description))
    assert_refused(path, written(with_leaf(description, route, wrong)))


def fields_of(value, route=()):
    """Every key of a dict and every item of a tuple, at any depth."""
    if isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*route, key), item
            yield from fields_of(item, (*route, key))


def loads(description):
    try:
        return persistence._rebuild(description)
    except Exception:  # `load` makes each of them a ValueError.
        return None


def assert_works(model):
    X = np.ones((2, model.n_features_in_))
    if hasattr(model, "feature_names_in_"):
        X = pd.DataFrame(X, columns=model.feature_names_in_)
    y = model.predict(X)
    if hasattr(model, "partial_fit"):
        model.partial_fit(X, y).predict(X)


EVERY_ESTIMATOR = [
    "format_2/bayesbinn",
    *(f"format_3/{name}" for name in ("groups", "stream", "wide_sparse")),
    *(f"latent_format_3/{name}" for name in ("kalman", "chain", "mixture_vb", "experts", "ogd")),
    *(f"options_format_3/{name}" for name in ("tempered", "routed", "mixture")),
]


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@pytest.mark.parametrize("kind", EVERY_ESTIMATOR)
def test_a_null_field_is_refused_or_the_model_works(kind):
    description = described(kind)
    for route, value in fields_of(description):
        if value is not None and (model := loads(with_leaf(description, route, None))) is not None:
            assert_works(model)


@pytest.mark.parametrize("kind", EVERY_ESTIMATOR)
def test_a_field_of_another_type_is_refused(kind):
    description = described(kind)
    for route, _ in fields_of(description):
        assert loads(with_leaf(description, route, {None: None})) is None, route


@pytest.mark.parametrize("kind", EVERY_ESTIMATOR)
def test_a_missing_field_is_refused(kind):
    # Not every model has these keys, and the keys within these dicts depend on the model.
    optional = {"feature_names_in_", "_exposure_index", "_encoding"}
    variable = {"requests", "prior_precision", "prior_strengths", "class_weight"}
    description = described(kind)
    for route, value in [((), description), *fields_of(description)]:
        if isinstance(value, dict) and not variable.intersection(route):
            for lost in value.keys() - optional:
                rest = {key: item for key, item in value.items() if key != lost}
                assert loads(with_leaf(description, route, rest)) is None, (route, lost)


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        ("format_3/stream", "stream.unfitted"),
        ("format_4/sorted_stream", "stream.summary.past"),
        ("format_3/groups", "fit.record.data_site"),
        ("format_3/groups", "fit.record.scaling.target"),
        ("format_2/bayesbinn", "fit.record.switches"),
    ],
)
def test_the_refusal_of_a_null_field_names_it(path, kind, route):
    content = written(with_leaf(described(kind), ("state", *route.split(".")), None))
    assert_refused(path, content, f"{route} must be")


def test_a_random_generator_cannot_point_outside_its_table(path):
    seed = np.random.RandomState(0)
    seed.set_state(("MT19937", seed.get_state()[1], 10**9))
    save(BLRRegressor(random_state=seed), path)
    assert_refused(path, path.read_bytes(), "random generator")


def test_what_the_user_set_may_be_nan(path):
    model = BLRRegressor().fit(*make_table("regression"))
    model.validation_score_ = np.nan
    save(model, path)
    assert_equal(load(path).__getstate__(), model.__getstate__())


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("step", ["numpy.lib.format.write_array", "os.fsync", "os.replace"])
def test_an_interrupted_save_leaves_the_old_file_and_no_other(monkeypatch, path, step, error):
    save(BLRRegressor(temperature=2), path)
    old = path.read_bytes()

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(step, fail)
    with pytest.raises(type(error)):
        save(BLRRegressor(), path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == old


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_a_private_file_stays_private(path):
    path.touch(0o600)
    save(BLRRegressor(), path)
    assert path.stat().st_mode & 0o777 == 0o600
