"""One replay buffer over the disks of a Ray cluster.

The buffer is split into *shards*. Each is an ordinary store on one node, and an actor on that node serves it. One more
actor, the *keeper*, finds, starts and watches the shards' actors; no step passes through it. A shard that does not
answer is *away*.

In the user's processes:

- `buffer` has `ShardedReplayBuffer`, the public handle, and `ownership` starts and stops its keeper.
- `writer` has the public writers, and `checks` casts their steps to the schema.
- `outbox` sends each of a writer's episodes to one shard, which `leases` chooses.
- `channel` gathers one writer's steps for one shard into *parcels*, and sends each until it is acknowledged. The
  public arguments and docs call these batches.
- `sampler` divides a batch among the shards, and joins their rows.
- `priorities` reads and sets priorities on the shards.
- `ids` converts between the buffer's ids and those of the shards.
- `calls` calls the actors with timeouts and retries, and tracks which shards are away.

In Ray's actors and tasks:

- `keeper` is the keeper's actor.
- `shard` is a shard's actor. It also defines the messages that the actor takes and returns.
- `masses` works out a shard's mass, which decides its share of a batch.
- `journal` counts each writer's steps in a file, so that a parcel that is sent twice is stored once.
- `disks` finds and creates the shards' folders on a node.

The way of one write: `ShardedWriter.add` checks the step against the schema. To begin an episode the writer needs a
*lease*, which names a shard and a number of steps, and it asks `Keeper.lease` for a new one when that has run out. The
step is copied into that shard's `Channel`, which sends its parcel to `Shard.append` once it is full or has waited long
enough. The shard notes the append in its `Journal`, writes the steps to its store, and returns how many of this
writer's steps it has. That count is the acknowledgement.

The way of one sample: `ShardedReplayBuffer.sample` calls `Sampler.request`, which divides the rows among the shards in
proportion to the masses that they last reported, and calls `Shard.sample` on each. A shard draws from its own store,
and returns its rows and its current mass. `Sampler.finish` waits for the answers, and asks again if the masses have
moved too far. Then it shuffles the rows into one batch, and puts the number of the shard into each id.

Handles and writers get pickled, together with the handles of their actors. So the names of the actors' methods and the
order of the fields in their messages must stay as they are. Those methods are called by name, which mypy cannot check.
"""

from ..._util.optional import require

require("ray", "ray")

from .buffer import ShardedReplayBuffer  # noqa: E402
from .calls import ShardUnavailableError, ShardWarning  # noqa: E402
from .writer import ShardedVectorWriter, ShardedWriter  # noqa: E402

__all__ = ["ShardUnavailableError", "ShardWarning", "ShardedReplayBuffer", "ShardedVectorWriter", "ShardedWriter"]
