"""The rows of a history, where a damaged file has ids that are far apart."""

import numpy as np

from mmreplay.sampling.table import _in_order_of_starts


def test_ids_whose_difference_overflows_give_columns_of_one_length():
    columns = {name: np.ones(3, int) for name in ("length", "return", "last_id", "end", "whole", "time")}
    columns |= {"first_id": np.array([5, -(2**63), 2]), "stream": np.arange(3)}
    ordered = _in_order_of_starts(columns)
    assert ordered["first_id"].tolist() == [-(2**63), 2, 5] and ordered["stream"].tolist() == [1, 2, 0]
