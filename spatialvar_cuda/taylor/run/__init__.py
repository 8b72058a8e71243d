"""From a graph to both terms: the plan, the passes and the slow path."""
