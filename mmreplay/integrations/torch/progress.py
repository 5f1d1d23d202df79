"""How far one worker has come in a pass, so that the pass can be resumed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...mix import Mix, load_own_state, own_state
from .passes import Pass, Plan


@dataclass
class Progress:
    """`chooser` is the mix or the selector whose state moves with each batch, if there is one."""

    current: Pass
    rng: np.random.Generator
    chooser: Any = None
    given: int = 0
    """How many batches this worker has given."""

    def dump(self) -> dict[str, Any]:
        epoch, plan, worker, num_workers = self.current
        chooser = self.chooser
        return {
            "epoch": epoch,
            "plan": plan.to_json(),
            "worker": [worker, num_workers],
            "given": self.given,
            "random": json.dumps(self.rng.bit_generator.state),
            "chooser": own_state(chooser) if isinstance(chooser, Mix) else getattr(chooser, "state_dict", dict)(),
        }

    def load(self, state: Mapping[str, Any]) -> Self:
        self.given, self.rng.bit_generator.state = state["given"], json.loads(state["random"])
        if isinstance(self.chooser, Mix):
            load_own_state(self.chooser, state["chooser"])
        elif state["chooser"]:
            self.chooser.load_state_dict(state["chooser"])
        return self


def saved_pass(state: Mapping[str, Any]) -> Pass:
    return Pass(state["epoch"], Plan.from_json(state["plan"]), *state["worker"])
