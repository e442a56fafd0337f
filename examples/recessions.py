"""Find US recessions without labels, from growth and the change in unemployment.

The data are from FRED and the Bureau of Labor Statistics, as statsmodels ships them.
"""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import macrodata

from sklearn_blr import BLRHiddenMarkovModel

quarters = macrodata.load_pandas().data
years = (quarters["year"] + (quarters["quarter"] - 1) / 4).to_numpy()[1:]
X = np.diff(np.column_stack([100 * np.log(quarters["realgdp"]), quarters["unemp"]]), axis=0)

model = BLRHiddenMarkovModel(2, covariance_type="tied", solver="em", n_init=5, random_state=0)
bad = model.fit(X).means_[:, 0].argmin()
chance = model.predict_proba(X)[:, bad]
print("Mean growth, % a quarter, in each state:", model.means_[:, 0].round(2))
print(f"The bad state lasts {1 / (1 - model.transmat_[bad, bad]):.1f} quarters on average")
bad_years = np.unique(years[model.predict(X) == bad].astype(int))
print("Years with a quarter in it:", bad_years)

figure, ax = plt.subplots(figsize=(8, 2.8), layout="constrained")
ax.plot(years, X[:, 0], linewidth=1)
ax.set_ylabel("growth, % a quarter")
shade = ax.twinx()
shade.fill_between(years, chance, color="C3", alpha=0.25, linewidth=0)
shade.set(ylim=(0, 1), ylabel="probability of the bad state")
figure.savefig("recessions.png", dpi=90)
