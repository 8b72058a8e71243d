"""The paper's experiments on sinusoids, correlated targets and the UCI sets."""
