"""The estimator against its baselines, on rows that it has not seen."""
