"""The pose experiment."""
