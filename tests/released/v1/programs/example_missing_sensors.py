"""Train on sensor readings with gaps, then fill each gap from the sensors that did report."""

import numpy as np

from spatialvar_cuda.estimator import SpatialVarianceRegressor

rng = np.random.default_rng(0)

# Six thermometers along a pipe, in kelvin. Power and flow are set points, met only roughly.
settings = rng.uniform([1.0, 0.5], [5.0, 2.0], size=(1000, 2))
power, flow = (settings * rng.normal(1, 0.08, size=settings.shape)).T[:, :, None]
truth = 290 + 10 * power * np.exp(-np.linspace(0, 2, 6) / flow) + rng.normal(0, 0.1, (1000, 6))
readings = np.where(rng.random(truth.shape) < 0.3, np.nan, truth)  # 30% never arrive

fitted = SpatialVarianceRegressor(max_epochs=30).fit(settings[:800], readings[:800])

settings, readings, truth = settings[800:], readings[800:], truth[800:]
gaps = np.isnan(readings)
filled = fitted.predict_distribution(settings, observed=readings)

error_alone = abs(fitted.predict(settings) - truth)[gaps].mean()
errors = abs(filled.mean.numpy() - truth)[gaps]
inside = (errors < 1.645 * filled.stddev.numpy()[gaps]).mean()
print(f"Mean error in a gap, from the set points alone: {error_alone:.2f} K")
print(f"With the other sensors too: {errors.mean():.2f} K, {inside:.0%} within the 90% interval")
