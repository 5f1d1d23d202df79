"""Batches as tensors, and datasets for PyTorch's DataLoader.

`tensors` converts batches, and `datasets` has the two datasets. Through `passes` their workers and ranks agree on each
pass, and `shards` divides the steps of a pass among them. `progress` saves how far a worker has come.
"""

from ..._util.optional import require

require("torch", "torch")

from .datasets import EpochDataset, ReplayDataset  # noqa: E402
from .tensors import sample, to_tensors  # noqa: E402

__all__ = ["EpochDataset", "ReplayDataset", "sample", "to_tensors"]
