"""How the rows of a field lie on disk."""
