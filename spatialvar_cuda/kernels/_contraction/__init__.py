"""Packed Hessians from tangents and cotangents."""
