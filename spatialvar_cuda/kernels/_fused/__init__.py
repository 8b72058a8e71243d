"""The fused executor: both terms of a whole network in one call."""
