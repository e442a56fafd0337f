"""Level, trend and season of the CO2 at Mauna Loa, with a forecast of five years held out.

The data are Keeling and Whorf's (Scripps Institution of Oceanography), as statsmodels ships them.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.linalg import block_diag
from statsmodels.datasets import co2

from sklearn_blr import BLRKalmanRegressor

months = co2.load_pandas().data["co2"].resample("MS").mean()  # Some are NaN.
past, future = months[:-60], months[-60:]


def rotation(period):
    angle = 2 * np.pi / period
    return [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]


# The weights are a level, its slope, and two waves. A row says which of them add up to y.
transition, row = block_diag([[1, 1], [0, 1]], rotation(12), rotation(6)), [1, 0, 1, 0, 1, 0]
model = BLRKalmanRegressor(transition=transition, fit_intercept=False)
model.fit([row] * len(past), past)
low, high = model.forecast_dist([row] * len(future)).interval(0.9)
coverage = np.mean((low <= future) & (future <= high))
print(f"Growth at the end: {12 * model.coef_[1]:.2f} ± {12 * model.coef_std_[1]:.2f} ppm a year")
print(f"The 90% intervals hold {coverage:.0%} of the months that were held out")

figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(8, 5), layout="constrained")
top.plot(months, ".", color="0.4", markersize=2, label="measured")
top.plot(past.index, model.coef_path_[:, 0], label="level")
top.fill_between(future.index, low, high, color="C1", alpha=0.5, label="90% forecast")
top.set_ylabel("CO2, ppm")
top.legend()
growth, half_width = 12 * model.coef_path_[:, 1], 12 * 1.645 * model.coef_path_std_[:, 1]
bottom.plot(past.index, growth)
bottom.fill_between(past.index, growth - half_width, growth + half_width, alpha=0.3)
bottom.set_ylabel("growth, ppm a year (90%)")
figure.savefig("carbon_dioxide.png", dpi=90)
