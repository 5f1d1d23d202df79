"""One replay buffer over the disks of a Ray cluster."""

from ..._util.optional import require

require("ray", "ray")

from .buffer import ShardedReplayBuffer  # noqa: E402
from .calls import ShardUnavailableError, ShardWarning  # noqa: E402
from .writer import ShardedVectorWriter, ShardedWriter  # noqa: E402

__all__ = ["ShardUnavailableError", "ShardWarning", "ShardedReplayBuffer", "ShardedVectorWriter", "ShardedWriter"]
