"""The same cases, read through PyTorch. They have a file of their own, so that the others need not import it."""

import ml_dtypes
import pytest
import torch
from torch.utils.data import DataLoader

from mmreplay.integrations.torch import EpochDataset, ReplayDataset

from .calls import Reading
from .cases import PLANS, name_of, plan_of_loaders, run
from .checks import flat


def arrays(item):
    """Numbers must be tensors, and text and bytes must be object arrays."""

    def array(value):
        if not isinstance(value, torch.Tensor):
            assert value.dtype == object
            return value
        if value.dtype == torch.bfloat16:
            return value.float().numpy().astype(ml_dtypes.bfloat16)
        return value.numpy()

    return {name: array(value) for name, value in flat(item).items()}


class Loading(Reading):
    def load(self, dataset, workers):
        return [arrays(item) for item in DataLoader(dataset, batch_size=None, num_workers=workers)]

    def some_workers(self, most):
        """Forking is slow once torch is loaded, so most cases go without."""
        return most if self.rng.random() < 0.15 else 0

    def loader(self):
        def read(size, count):
            dataset = ReplayDataset(self.source, size, count=count, seed=self.case.seed, **self.options, **self.out())
            # Several workers would give a queue's batches out of order.
            return self.load(dataset, self.some_workers(1 if self.parts[0].picks.has_memory else 2) * (count > 1))

        self.iterate(read)

    def epoch_loader(self):
        """Here `replace` stands for giving that option at all."""
        options = {name: value for name, value in self.options.items() if value}
        size = min(self.rng.randint(5, 20), self.most() // 2 + 1)
        drop_last, workers, seen = self.rng.random() < 0.3, self.some_workers(2), []
        dataset = EpochDataset(self.source, size * len(self.parts), drop_last=drop_last, **options, **self.out())
        for item in self.load(dataset, workers):
            self.check(item, size if drop_last or len(self.parts) > 1 else min(size, len(item["ids"])))
            seen += zip(item.get("source", item["ids"] * 0).tolist(), item["ids"].tolist(), strict=True)
        assert len(seen) == len(set(seen))
        if drop_last or len(self.parts) > 1:
            assert 0 <= self.most() - len(seen) // len(self.parts) < size * max(workers, 1)
        else:
            assert len(seen) == self.most()


@pytest.mark.parametrize("case", [case for seed in PLANS for case in plan_of_loaders(seed)], ids=name_of)
def test_case(case, fast):
    run(case, fast, Loading)
