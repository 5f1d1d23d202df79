"""Adapters for other libraries. Each needs the extra of the same name, as in `pip install 'mmreplay[sb3]'`."""
