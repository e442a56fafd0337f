"""The five displays of sklearn_blr.plots.

Writes plots.png, and band.png with the predictive band alone.
"""

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image
from sklearn.datasets import load_wine, make_classification
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler

from sklearn_blr import BLRClassifier, BLRMixtureOptimizer, BLRRegressor
from sklearn_blr.plots import (
    CalibrationDisplay,
    CoefficientDisplay,
    ConvergenceDisplay,
    MixtureDisplay,
    PredictiveBandDisplay,
)


def himmelblau(points):
    x, y = points.T
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "legend.fontsize": 9})
rng = np.random.default_rng(0)
figure = plt.figure(figsize=(12.5, 7.2), layout="constrained")
top, bottom = figure.subfigures(2)
panels = [*top.subplots(1, 3, width_ratios=[1.2, 0.8, 1]), *bottom.subplots(1, 3)]

# Two stretches of rows, so that the band has a gap to widen in.
x = np.concatenate([rng.uniform(0, 4, 60), rng.uniform(6.5, 10, 60)])
y = np.sin(1.2 * x) + 0.15 * x + rng.normal(0, 0.25, x.size)
splines = make_pipeline(SplineTransformer(n_knots=9), BLRRegressor(standardize=False))
band = PredictiveBandDisplay.from_estimator(splines.fit(x[:, None], y), x[:, None], y, ax=panels[0])
panels[0].set(title="PredictiveBandDisplay", xlabel="x")

wine = load_wine(as_frame=True)
model = make_pipeline(StandardScaler(), BLRClassifier())
model.fit(wine.data, wine.target_names[wine.target])
CoefficientDisplay.from_estimator(model, top_k=6, ax=panels[1])
panels[1].set_title("CoefficientDisplay")

result = BLRMixtureOptimizer(temperature=10, random_state=0).minimize(
    himmelblau, bounds=[(-6, 6), (-6, 6)], vectorized=True
)
MixtureDisplay.from_result(result, himmelblau, vectorized=True, ax=panels[2])
panels[2].set_title("MixtureDisplay")

# These counts vary more than Poisson's, whose intervals are therefore too narrow. The Poisson fit
# warns of that, and the plot shows it.
X = rng.normal(size=(1000, 3))
counts = rng.poisson(np.exp(1.5 + X @ [0.5, -0.3, 0]) * rng.gamma(2, 0.5, 1000))
X_train, X_test, y_train, y_test = train_test_split(X, counts, test_size=0.5, random_state=0)
coverages = {}
for name in ("poisson", "negative_binomial"):
    model = BLRRegressor(name).fit(X_train, y_train)
    coverages[name] = CalibrationDisplay.from_estimator(
        model, X_test, y_test, name=name, ax=panels[3]
    )
panels[3].set_title("CalibrationDisplay of regressors")

X, y = make_classification(
    4000, n_redundant=0, n_clusters_per_class=1, flip_y=0, class_sep=0.6, random_state=0
)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.75, random_state=0)
model = BLRClassifier().fit(X_train, y_train)
CalibrationDisplay.from_estimator(model, X_test, y_test, ax=panels[4])
panels[4].set_title("CalibrationDisplay of a classifier")

for rate in (0.2, 0.5, 1.0):
    model = BLRClassifier(prior_precision=1.0, learning_rate=rate).fit(X_train, y_train)
    ConvergenceDisplay.from_estimator(model, excess=True, name=f"rate {rate}", ax=panels[5])
panels[5].set_title("ConvergenceDisplay")

figure.savefig("plots.png", dpi=90)
Image.open("plots.png").convert("RGB").quantize().save("plots.png", optimize=True)  # fewer bytes

figure, ax = plt.subplots(figsize=(9, 2.4), layout="constrained")
band.plot(ax)
ax.set(xlabel="", ylabel="", xmargin=0.005)
labels = ["prediction", "90% for the curve", "90% for a new point"]
handles = [*band.lines_, *band.epistemic_bands_, band.predictive_band_]
ax.legend(handles, labels, loc="upper left", ncols=3, frameon=False, borderaxespad=0.2)
figure.savefig("band.png", dpi=110)
