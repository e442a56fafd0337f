"""The stand-in's loss and derivatives, against many rows that are drawn from its cells."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_blr.data import Rows
from sklearn_blr.data.cells import Cells
from sklearn_blr.families import Gaussian
from sklearn_blr.families.covariance import Dense
from sklearn_blr.inference.stream.stand_in import StandIn, cell_columns
from sklearn_blr.models.linear import LinearModel
from tests.tables import estimator_for, make_table


@pytest.mark.parametrize("kind", ["full", "tied"])
@pytest.mark.parametrize("task", ["binary", "softmax", "student_t", "heteroscedastic"])
def test_it_is_the_expected_loss_of_gaussian_rows(task, kind):
    X, y = make_table(task, 100, 3)
    result = estimator_for(task, solver="von").fit(X, y)._result
    scaling, likelihood, mean = result.scaling, result.likelihood, result.mode.q.mean / 2
    columns = cell_columns(Rows(X, y), result.traits, keeps_sparse=False)
    labels = y if result.n_classes else np.zeros(100, int)
    cells = Cells.empty(kind, columns.shape[1]).including(columns, np.ones(100), labels)
    stand_in = StandIn(cells, scaling, likelihood, mean.reshape(likelihood.n_outputs, -1))

    drawn, weight, cell = cells.sample(100_000)
    targets = cells.labels[cell] if result.n_classes else drawn[:, -1]
    rows = Rows(drawn[:, :3], (targets - scaling.target_center) / scaling.target_scale, weight)
    model = LinearModel(scaling.design, likelihood, row_variance=0.0)
    expected = model.data_term(Gaussian.unit(mean, Dense()), rows)
    linear, curvature = expected.site.parts

    assert stand_in.loss == pytest.approx(expected.loss, rel=0.01)
    assert_allclose(stand_in.gradient, -linear, atol=0.03 * np.abs(linear).max())
    matrix = stand_in.matrix(Dense())
    assert_allclose(matrix.entries, curvature.entries, atol=0.03 * curvature.entries.max())
    assert_allclose(stand_in.times(linear), matrix @ linear, rtol=1e-6)
