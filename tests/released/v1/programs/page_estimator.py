from spatialvar_cuda.estimator import SpatialVarianceRegressor, compare

print(compare(X, y))  # is a covariance per row worth having here?

fitted = SpatialVarianceRegressor(verbose=True).fit(X, y)  # a NaN in y is unobserved
fitted.predict(X_new)  # the mean, as an array
dist = fitted.predict_distribution(X_new)  # a Gaussian in float64, in the units of y
fitted.predict_distribution(X_new, observed=y_with_gaps).mean  # the gaps filled in

fitted.calibrate(X_unseen, y_unseen)
region = fitted.predict_region(X_new, level=0.9)

fitted.save("fit.safetensors")
fitted = SpatialVarianceRegressor.load("fit.safetensors")

from spatialvar_cuda.calibration import Conformal

region = Conformal(layer(x_unseen), y_unseen).region(layer(x_new), level=0.9)

from spatialvar_cuda.training import Batches, Learner, train

learner = Learner(
    layer,
    lambda x, y: -layer(x).log_prob(y).mean(),
    lr=1e-3,
    validate=lambda: -layer(x_valid).log_prob(y_valid).mean(),
    patience=10,
)
train([learner], Batches(x, y, batch_size=64), epochs=200)
