"""The minimum is right beside a wall. The rule's solution keeps its distance.

After figure 1 of Khan and Rue (2023). Writes wall.png.
"""

import matplotlib.pyplot as plt
import numpy as np

from sklearn_blr import BLRMixtureOptimizer


def loss(x):
    return np.where(x >= 0, x**2 / 2, 25 * x**2)


x = np.linspace(-0.6, 2.4, 500)
figure, (top, bottom) = plt.subplots(2, figsize=(6.5, 4.5), sharex=True, layout="constrained")
top.plot(x, loss(x), "k")
top.plot(0, 0, "k+", markersize=12, label="minimum")

for temperature in (0.1, 0.4, 1):
    optimizer = BLRMixtureOptimizer(n_components=1, temperature=temperature, random_state=0)
    gaussian = optimizer.approximate(lambda points: -loss(points[:, 0]), [0.0], vectorized=True)
    mean, std = gaussian.means.item(), gaussian.covariances.item() ** 0.5
    print(f"temperature {temperature}: mean {mean:.3f}, sd {std:.3f}")

    (line,) = bottom.plot(x, np.exp(gaussian.logpdf(x)), label=f"temperature {temperature}")
    top.plot(mean, loss(mean), "o", color=line.get_color())

top.set(ylabel="loss", ylim=(-0.2, 3), title="The warmer the Gaussian, the further from the wall")
bottom.set(xlabel="x", ylabel="the Gaussian's density")
top.legend(loc="upper center")
bottom.legend()
figure.savefig("wall.png", dpi=90)
