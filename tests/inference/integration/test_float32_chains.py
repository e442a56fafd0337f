"""The probit's chains use an approximation of the normal cdf in float32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sklearn_blr.likelihoods.probit import ProbitModel


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("label", [0, 1])
def test_the_probit_s_chains_see_its_loss_and_slope(label, dtype, tolerance):
    sizes = np.r_[np.linspace(0, 10, 1001), np.geomspace(10, 1000, 50)]
    f = np.r_[-sizes, sizes].astype(dtype)
    model, y = ProbitModel(), np.full(f.size, label, dtype)
    expected = model.pointwise(y.astype(float), f.astype(float))[:2]
    found = model.chain_losses(y, f[None, None], {})[0], model.chain_slopes(y, f[None, None], {})
    assert_allclose([each.ravel() for each in found], expected, rtol=tolerance, atol=tolerance)
