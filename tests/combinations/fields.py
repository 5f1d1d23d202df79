"""What the fields of a step hold, and how they are stored. Every value spells out a number, its *tag*."""

import ml_dtypes
import numpy as np

from mmreplay import Field

from ..helpers import frames, pictures

# For each kind: what has to be declared, the value for a tag, and a default.
KINDS = {
    "numbers": ({}, frames, -7),
    "complex": ({}, lambda tag: np.complex64(tag + 1j), 3),
    "bfloat16": ({"dtype": "bfloat16"}, lambda tag: np.array(divmod(tag, 256), ml_dtypes.bfloat16), -0.5),
    "pixels": ({}, lambda tag: pictures(tag)[..., None].repeat(3, axis=-1), 9),
    "nested": ({}, frames, -7),
    "text": ({"dtype": str}, lambda tag: f"é{tag}" * (tag % 3), "none"),
    "bytes": ({"dtype": bytes}, lambda tag: b"\0%d\0" % tag * (tag % 3), b"none\0"),
    "ragged": ({"shape": (None, 2), "dtype": "int32"}, lambda tag: frames(tag).reshape(3, 2)[: tag % 4], [[5, 5]]),
    "ragged text": ({"shape": (None,), "dtype": str}, lambda tag: [str(tag)] * (tag % 3), []),
}

# Where an encoding has several forms, the seed of a case picks one.
ENCODINGS = {
    "raw": [{}],
    "lz4": [{"codec": "lz4"}],
    "zstd": [{"codec": "zstd"}],
    "pooled": [{"pool": "p"}],
    "pooled compressed": [{"pool": "p", "codec": codec} for codec in ("lz4", "zstd")],
    "stacked": [{"pool": "p", "stack_axis": axis, "codec": codec} for axis in (0, -1) for codec in (None, "zstd")],
    "jpeg": [{"codec": "jpeg", "quality": 100, **pool} for pool in ({}, {"pool": "p", "stack_axis": 0})],
    "mutable": [{"mutable": True}],
    "mutable encoded": [{"mutable": True, "codec": "zstd"}, {"mutable": True, "pool": "p"}],
}

# For each kind of reward: its declaration, and its value.
REWARDS = {
    "float32": ({}, lambda tag: np.float32(tag % 199)),
    "array": ({"codec": "zstd"}, lambda tag: np.float64([tag % 199, -1])),
    "bfloat16": ({"dtype": "bfloat16"}, lambda tag: ml_dtypes.bfloat16(tag % 199)),
    "ragged": ({"shape": (None,), "dtype": "float32"}, lambda tag: np.float32([tag] * (tag % 3))),
}


class Fields:
    """The fields of a case. Its kind and its encoding are those of `obs/x` and `next_obs/x`."""

    def __init__(self, case):
        self.case = case
        self.encoding = ENCODINGS[case.encoding][case.seed % len(ENCODINGS[case.encoding])]
        self.has_goals = case.view in ("hindsight", "offsets")  # each field adds to the time that a store takes
        self.groups = ["obs", "next_obs"] if case.next_obs else ["obs"]
        self.leaves = ["x/a", "x/deep/b"] if case.kind == "nested" else ["x"]
        self.varied = [f"{group}/{leaf}" for group in self.groups for leaf in self.leaves]
        self.ragged = [*self.varied * (case.kind == "ragged"), *["reward"] * (case.reward == "ragged")]

    def schema(self, plain=False):
        """With `plain`, the same values are stored without the case's encoding."""
        declared, _, default = KINDS[self.case.kind]
        options = {**declared, **({} if plain else self.encoding)}
        if self.case.default:
            options["default"] = default
            if self.case.kind not in ("text", "bytes", "ragged", "ragged text"):
                options.update(shape=self._given(1).shape, dtype=self._given(1).dtype)
        varied = {f"{group}/x": Field(**options) for group in self.groups}
        return {**varied, "reward": Field(**REWARDS[self.case.reward][0])}

    def _given(self, tag):
        value, axis = KINDS[self.case.kind][1], self.encoding.get("stack_axis")
        if axis is None:
            return value(tag)
        return np.stack([value(tag), value(tag + 1)], axis)

    def _stored(self, tag):
        given, default = self._given(tag), KINDS[self.case.kind][2]
        if isinstance(given, str | bytes):
            return default
        return np.array(default, given.dtype) if self.case.kind == "ragged" else np.full_like(given, default)

    def step(self, tag, goal, end):
        """The step as it is written, with None where a default is to stand in, and as it must be read."""
        given = {
            "action": np.int64(tag),
            "reward": REWARDS[self.case.reward][1](tag),
            "terminated": np.bool_(end in ("terminated", "both")),
            "truncated": np.bool_(end in ("truncated", "both")),
        }
        if self.has_goals:
            given["info/bonus"] = np.float32(tag % 5)
        defaults = {}
        for at, group in enumerate(self.groups, tag):
            if self.has_goals:
                given[f"{group}/achieved_goal"] = np.int32([at, 1])
                given[f"{group}/desired_goal"] = np.int32([goal, -1])
            for own, leaf in enumerate(self.leaves, at):
                given[f"{group}/{leaf}"] = self._given(own)
                if self.case.default and own % 5 == 2:
                    given[f"{group}/{leaf}"], defaults[f"{group}/{leaf}"] = None, self._stored(own)
        return given, {**given, **defaults}


def within(name, groups):
    return any(name == group or name.startswith(f"{group}/") for group in groups)
