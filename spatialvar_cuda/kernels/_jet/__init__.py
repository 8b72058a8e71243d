"""The chain rule of an elementwise function over all lanes of a jet."""
