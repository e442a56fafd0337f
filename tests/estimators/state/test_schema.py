"""The schema against the stored files of the current format, and the classes that it describes."""

import json
import pickle
import zipfile
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

import sklearn_blr
from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor, load, save
from sklearn_blr.estimators.state import restore_component, schema
from sklearn_blr.estimators.state.saved_types import Key, Record
from tests.latent.models import MODELS, fitted
from tests.tables import make_table

DATA = Path(__file__).parents[2] / "data"
FILES = sorted(DATA.glob(f"*format_{schema.FORMAT}/*.npz"))
RECORDS = {name: value for name, value in vars(schema).items() if isinstance(value, Record)}


def header_of(path):
    return json.loads(np.load(path)["sklearn_blr.json"].tobytes())


def contents(value, archive):
    """The header with each array in place of its name, and without the order of keys."""
    if isinstance(value, list):
        return [contents(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        return archive.read(f"{content}.npy")
    if tag == "dict":
        return {str(key): contents(item, archive) for key, item in content}
    return {tag: contents(content, archive)}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_file_is_written_again_with_the_same_keys_and_values(tmp_path, path):
    with zipfile.ZipFile(path) as archive:
        expected = contents(header_of(path), archive)
    for model in (load(path), pickle.loads(path.with_suffix(".pkl").read_bytes())):
        save(model, tmp_path / "model.npz")
        with zipfile.ZipFile(tmp_path / "model.npz") as archive:
            assert_equal(contents(header_of(tmp_path / "model.npz"), archive), expected)


def test_the_stored_files_cover_every_estimator():
    assert {type(load(path)).__name__ for path in FILES} == schema.ESTIMATORS.keys()


@pytest.mark.parametrize("name", [name for name in RECORDS if is_dataclass(RECORDS[name].build)])
def test_every_field_has_a_key(name):
    record = RECORDS[name]
    unsaved = {"filter_state"}  # Saving refits a stream, which replaces it.
    names = {field.name for field in fields(record.build)} - unsaved
    assert {key.attribute for key in record.keys} == names


@pytest.mark.parametrize("name", schema.ESTIMATORS)
def test_every_parameter_has_a_key(name):
    keys = schema.ESTIMATORS[name].parameters
    assert sorted(key.attribute for key in keys) == sorted(
        getattr(sklearn_blr, name)().get_params()
    )


@pytest.mark.parametrize("name", schema.COMPONENT.keys)
def test_every_parameter_of_a_component_has_a_key(name):
    component = restore_component({"component": name, "parameters": {}})
    assert {key.attribute for key in schema.COMPONENT.keys[name]} == component.get_params().keys()


def fresh_model(name):
    if name in MODELS:
        return fitted(name)
    X, y = make_table("binary", 40)
    if name == "optimizer":
        return BLRMixtureOptimizer(n_components=2, random_state=0).fit(X, y)
    model = BLRClassifier() if name == "classifier" else BLRRegressor()
    return model.fit(X, y).partial_fit(X[:1], y[:1])


@pytest.mark.parametrize("name", [*MODELS, "regressor", "classifier", "optimizer"])
def test_every_attribute_has_a_key_or_is_derived(tmp_path, name):
    """One without a key would be saved under its name in the code."""
    model = fresh_model(name)
    table = schema.ESTIMATORS[type(model).__name__]
    known = {key.attribute for key in (*table.parameters, *table.learnt)} | table.derived
    assert vars(model).keys() <= known
    save(model, tmp_path / "model.npz")
    if name in ("regressor", "classifier"):
        assert load(tmp_path / "model.npz")._stream.structure == model._stream.structure


def test_renaming_a_field_does_not_change_what_is_saved():
    @dataclass
    class Renamed:
        new_name: float

    record = Record(Renamed, Key("old_name", "new_name", schema.NUMBER))
    assert record.write(Renamed(2.0)) == {"old_name": 2.0}
    assert record.read({"old_name": 2.0}) == Renamed(2.0)
