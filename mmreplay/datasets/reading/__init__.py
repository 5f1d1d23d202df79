"""What the readers of all formats share.

A format returns a `source.Source`: rows in the dataset's own names and alignment. `conversion.py` turns those into
steps, by way of `names.py`, `reset_rows.py`, `ends.py`, `alignment.py`, `declaring.py` and `images.py`, and `facts.py`
labels the episodes. The other modules help a format to read its files.

A few words have a meaning of their own here:

- An *array* is a named part of the dataset, such as a column of a table. Most arrays become fields.
- A *row* is what all arrays have at one index. The alignment says how rows become steps.
- A *fact* is something that the dataset says about one episode. Most facts become labels.
- A *break* is where the format itself ends a run of rows, as the end of a file does.
"""
