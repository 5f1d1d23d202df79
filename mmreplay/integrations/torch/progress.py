"""How far one worker has come in a pass, so that the pass can be resumed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...mix import Mix, load_own_state, own_state
from .passes import Pass, Plan


@dataclass
class Progress:
    """What one worker needs in order to resume a pass."""

    current: Pass
    rng: np.random.Generator
    selection: Any = None
    """The `Mix` or the selector whose state changes with each batch, if there is one."""
    given: int = 0
    """How many batches this worker has given."""

    def state_dict(self) -> dict[str, Any]:
        epoch, plan, worker, num_workers = self.current
        return {
            "epoch": epoch,
            "plan": plan.to_json(),
            "worker": [worker, num_workers],
            "given": self.given,
            "random": json.dumps(self.rng.bit_generator.state),
            "selection": self._selection_state(),
        }

    def _selection_state(self) -> dict[str, Any]:
        if isinstance(self.selection, Mix):
            return own_state(self.selection)
        return self.selection.state_dict() if hasattr(self.selection, "state_dict") else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.given = state["given"]
        self.rng.bit_generator.state = json.loads(state["random"])
        if isinstance(self.selection, Mix):
            load_own_state(self.selection, state["selection"])
        elif state["selection"]:
            self.selection.load_state_dict(state["selection"])


def saved_pass(state: Mapping[str, Any]) -> Pass:
    """The pass that was under way when `Progress.state_dict` returned this state."""
    return Pass(state["epoch"], Plan.from_json(state["plan"]), *state["worker"])
