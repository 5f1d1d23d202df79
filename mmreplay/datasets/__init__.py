"""Datasets in and out. Each format has a module with `detect` and `read`, and `write` if it is exported."""
