"""Importing and exporting datasets. Each format has a module of its own, and a line in `formats.FORMATS`."""
