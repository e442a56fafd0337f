"""Cluster wines without their labels. Variational Bayes empties the components that it can spare.

The data are Forina and others' analyses of three Italian cultivars, as scikit-learn ships them.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_blr import BLRGaussianMixture

wines, cultivars = load_wine(return_X_y=True)
X = make_pipeline(StandardScaler(), PCA(2)).fit_transform(wines)

model = BLRGaussianMixture(8, solver="vb", n_init=5, tol=1e-6, random_state=0)
clusters = model.fit_predict(X)
agreement = adjusted_rand_score(cultivars, clusters)
print("Weights:", np.sort(model.weights_)[::-1].round(2))
print(f"Adjusted Rand index against the cultivars: {agreement:.2f}")

grid = np.meshgrid(np.linspace(-5, 5, 200), np.linspace(-4.5, 4.5, 200))
log_density = model.score_samples(np.reshape(grid, (2, -1)).T).reshape(200, 200)
figure, ax = plt.subplots(figsize=(5.5, 4.5), layout="constrained")
ax.contour(*grid, np.exp(log_density), 6, colors="0.7", linewidths=0.8)
for index, cluster in enumerate(np.unique(clusters)):
    ax.scatter(*X[clusters == cluster].T, s=12, label=f"cluster {index + 1}")
ax.set(xlabel="first principal component", ylabel="second")
ax.legend()
figure.savefig("wines.png", dpi=90)
