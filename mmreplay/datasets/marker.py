"""The description that an export puts into a dataset, so that importing it again needs no guessing."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import DatasetError
from ..schema.flags import renamed_ends
from ..schema.names import flatten

MARKER = "mmreplay"
"""The key under which an exported dataset keeps its `Marker`."""
LABEL_PREFIX = "label_"
"""The prefix of the name of an array that has a label for each episode."""
FLAGS = ("terminated", "truncated")
"""The usual fields that end an episode."""


class Marker(NamedTuple):
    """What an export records about the store that it came from."""

    names: dict[str, str]
    """The field name for each of the dataset's arrays, in the order of the store's fields."""
    ends: list[str]
    """The fields that end an episode."""
    attrs: dict[str, Any]
    """The store's notes."""
    labels: Mapping[str, str] = {}
    """The label for each of the arrays or attributes that hold one."""

    def dumps(self) -> str:
        """The marker as JSON. Release 0.1 can read it if there are no labels."""
        return json.dumps({key: value for key, value in self._asdict().items() if value or key != "labels"})

    def ends_after(self, fields: Mapping[str, str]) -> list[str]:
        """The ends of the new store, given the field that each of the arrays to import becomes."""
        new_names = {field: fields[name] for name, field in self.names.items() if name in fields}
        return renamed_ends(self.ends, self.names.values(), new_names)

    @staticmethod
    def loads(text: Any) -> "Marker | None":
        """Parse and check what `dumps` wrote. None, for a dataset that has no marker, gives None."""
        if text is None:
            return None
        marker = Marker(**json.loads(text))
        if not all(map(isinstance, marker, (dict, list, dict, dict))):
            raise DatasetError(f"its {MARKER!r} entry is {text!r:.200}, expected names, ends and attrs")
        flatten(dict.fromkeys([*marker.names.values(), *marker.ends]), paths=True)  # raises for an invalid field name
        return marker
