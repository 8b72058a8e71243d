"""A recorded model, and the derivatives of each of its ops."""
