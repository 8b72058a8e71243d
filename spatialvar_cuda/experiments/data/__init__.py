"""Generated data, and the UCI sets from their original files."""
