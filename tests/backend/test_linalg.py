import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_blr.backend import linalg


@pytest.mark.parametrize("size", [1, 33, 310])
def test_triangular_shortcuts_equal_the_dense_products(size):
    rows = np.random.default_rng(0).standard_normal((2, 2 * size, size))
    matrix = rows.mT @ rows
    upper = linalg.cholesky(matrix).mT
    assert_allclose(linalg.invert_upper(upper), np.linalg.inv(upper), atol=1e-12)
    assert_allclose(linalg.congruence(upper, matrix), upper.mT @ matrix @ upper, atol=1e-8)
    norms = linalg.squared_row_norms(rows[0], upper[0], upper=True)
    assert_allclose(norms, np.sum((rows[0] @ upper[0]) ** 2, axis=1))
    for weights in (rows[1, :, 0], rows[1, :, 0] ** 2):
        assert_allclose(
            linalg.weighted_gram(rows[0], weights), rows[0].T * weights @ rows[0], atol=1e-10
        )


@pytest.mark.parametrize("entry", [-1.0, np.nan, np.inf])
def test_cholesky_refuses_what_is_no_precision(entry):
    with pytest.raises(np.linalg.LinAlgError):
        linalg.cholesky(np.diag([1.0, entry]))
