"""The parts of the recorders for Gymnasium and PettingZoo.

`spaces` copies observations and actions, and `infos` picks the keys of an info that are stored. `resets` finds out how
an environment resets itself.
"""

from ..._util.optional import require

require("gymnasium", "gymnasium")
