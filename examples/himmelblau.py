"""Components converge to the four minima of Himmelblau's function as the temperature falls.

Writes himmelblau.png.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_blr import BLRMixtureOptimizer


def himmelblau(points):
    x, y = points.T
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2


bounds = [(-6, 6), (-6, 6)]
grid = np.stack(np.meshgrid(*[np.linspace(-6, 6, 200)] * 2, indexing="ij"), axis=-1)
angles = np.linspace(0, 2 * np.pi, 100)
circle = np.stack([np.cos(angles), np.sin(angles)])

figure, panels = plt.subplots(1, 3, figsize=(10, 4.1), sharey=True, layout="constrained")
for panel, temperature in zip(panels, (50, 10, 1), strict=True):
    optimizer = BLRMixtureOptimizer(temperature=temperature, random_state=0)
    result = optimizer.minimize(himmelblau, bounds=bounds, vectorized=True)
    mixture = result.mixture
    print(f"temperature {temperature}: weights {mixture.weights.round(2)}")

    panel.contour(*grid.T, np.log1p(himmelblau(grid)), levels=12, colors="0.8", linewidths=0.7)
    panel.plot(*result.xl.T, "k+", markersize=4)
    for weight, mean, covariance in zip(
        mixture.weights, mixture.means, mixture.covariances, strict=True
    ):
        outline = mean[:, None] + 2 * np.linalg.cholesky(covariance) @ circle
        panel.fill(*outline, facecolor=("C0", 0.25), edgecolor="C0")
        height = outline[1].max() + 0.5 if mean[1] > 0 else outline[1].min() - 0.5
        panel.text(mean[0], height, f"{weight:.2f}", ha="center", va="center")
    panel.set(title=f"temperature {temperature}", xlabel="x", aspect="equal")

print("minima:", result.xl.round(4), sep="\n")
panels[0].set_ylabel("y")
figure.suptitle("Each minimum (+), with its component at two standard deviations and its weight")
figure.savefig("himmelblau.png", dpi=90)
