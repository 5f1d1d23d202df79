"""Self-contained HTML pages about one run, or about several.

The names of runs, fields and labels, the values of labels, and notes come from users. They appear only as escaped text,
and are never drawn inside a chart, where matplotlib would interpret them.
"""

from .comparison import compare
from .single import report

__all__ = ["compare", "report"]
