"""Gram matrices and the assembly of the covariance."""
