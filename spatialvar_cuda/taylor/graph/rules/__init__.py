"""One rule per op: its linear map, that map's transpose, and its local curvature."""
