"""Distributions, losses and CMAE: tensors in, never models."""
