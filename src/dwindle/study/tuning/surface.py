"""A smooth surface through noisy losses, which says where another run promises the most."""

import math
from collections.abc import Mapping

import numpy as np
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

type Place = tuple[float, float]  # Doublings from the guess, of lr and of the paper's λ = lr·weight_decay.

NO_DECAY = -math.inf
# A dozen runs are too few to fit these. Half or twice as much changes little.
SMOOTH_OVER = 3.0, 3.5  # Doublings of the rate and of λ.
NOISE = 0.05  # The part of the losses' variance that is chance.
LEAN = 0.25  # The doublings by which the best rate rises as λ doubles.


def promising(losses: Mapping[Place, float], window: range, highest: float, count: int) -> list[Place]:
    """New places by expected improvement, with λ in `window` and up to `highest`. The window starts at none."""

    def features(places: list[Place]) -> np.ndarray:
        rates, decays = np.array(places).T
        decays = np.logaddexp2(decays, window.start)
        return np.column_stack([rates - LEAN * decays, decays])

    places, heights = list(losses), _heights(np.array(list(losses.values())))
    surface = GaussianProcessRegressor(Matern(SMOOTH_OVER, nu=2.5), alpha=NOISE, optimizer=None)
    smoothed = surface.fit(features(places), heights).predict(features(places))
    rate = places[smoothed.argmin()][0]
    decays = [NO_DECAY, *(decay for decay in window[1:] if decay <= highest)]
    new = [(rate + step, decay) for step in range(-3, 4) for decay in decays if (rate + step, decay) not in losses]
    for _ in range(min(count, len(new))):
        means, deviations = surface.predict(features(new), return_std=True)
        gains = (smoothed.min() - means) / deviations
        best = int(np.argmax(deviations * (gains * norm.cdf(gains) + norm.pdf(gains))))
        # It counts as run, at the expected loss, so that the next one goes elsewhere.
        places, heights = [*places, new.pop(best)], np.append(heights, means[best])
        surface.fit(features(places), heights)
    return places[len(losses) :]


def _heights(losses: np.ndarray) -> np.ndarray:
    """On a scale that a run which blew up cannot dominate. Zero, which stands where nothing has run, is a poor loss."""
    finite = losses[losses < math.inf] - losses.min()
    usual = np.median(finite) or finite.max() or 1.0
    heights = np.log(np.minimum(losses - losses.min(), min(finite.max() + usual, 30 * usual)) + usual)
    return (heights - np.quantile(heights, 0.9)) / (heights.std() or 1.0)
