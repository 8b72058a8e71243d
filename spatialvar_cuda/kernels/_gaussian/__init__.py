"""The Gaussian's density, conditionals and factor, from the parts of Σ."""
