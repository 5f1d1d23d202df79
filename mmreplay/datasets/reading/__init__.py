"""What the readers of all formats share.

A format yields a `source.Source`: rows in the dataset's own names and alignment. `conversion.py` turns those into
steps, by way of `names.py`, `ends.py`, `alignment.py` and `images.py`. The other modules help a format to read its
files.
"""
