"""From a user's model to a checked graph, without touching the model."""
