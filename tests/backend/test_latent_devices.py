"""Smoothers, chains, mixtures and online learners give the same answers on a device."""

import pytest
from numpy.testing import assert_allclose

from sklearn_blr.backend import place_of
from tests.latent.models import MODELS, answers, fitted, rows_for


@pytest.mark.parametrize("name", MODELS)
def test_fits_and_predictions_on_the_device(place, name):
    model = fitted(name, place.move)
    assert place_of(model.predict(place.move(rows_for(model)))) == place
    assert_allclose(answers(model, place.move), answers(fitted(name)), rtol=1e-4, atol=1e-6)
