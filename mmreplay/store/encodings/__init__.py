"""How the rows of a column lie on disk. `column.py` has the protocol, and `codecs.py` the list of encodings."""
