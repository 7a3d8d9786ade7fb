"""A layer keeps its cells between calls, and never once its weights have changed."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from cimc.ops import memo
from cimc.ops.memo import Memo


def adam_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], fused=True).step()


WRITES = {
    "in place": lambda weight: weight.detach().add_(1),
    "through data": lambda weight: weight.data.__setitem__((99, 99), 5.0),
    "new data": lambda weight: setattr(weight, "data", weight.data + 1),
    "another view": lambda weight: setattr(weight, "data", weight.data.T),
    "through NumPy": lambda weight: np.negative(weight.detach().numpy(), out=weight.detach().numpy()),
    "as an output": lambda weight: torch.mm(weight.data + 1, weight.data + 2, out=weight.data),
    "a fused optimizer": adam_step,
}


@pytest.fixture
def weight():
    return nn.Parameter(torch.randn(100, 100))


def recalled(kept, weight):
    return kept.get(lambda: weight.detach().numpy().copy(), weight)


@pytest.mark.parametrize("write", WRITES)
def test_every_kind_of_write_is_noticed_by_all_who_share_the_weight(weight, write):
    memos = Memo(), Memo()
    for _ in range(3):
        for kept in (*memos, *memos):
            np.testing.assert_array_equal(recalled(kept, weight), copy.deepcopy(weight).detach())
        WRITES[write](weight)


@pytest.mark.parametrize("source", ["a view", "an array", "shared memory"])
def test_a_write_through_an_address_from_before_is_noticed(weight, source):
    if source == "shared memory":
        weight.share_memory_()
    array = weight.detach().numpy()
    if source == "an array":
        weight.data = torch.from_numpy(array := array.copy())
    kept = Memo()
    assert recalled(kept, weight) is recalled(kept, weight)
    array[3, 4] = 77
    assert recalled(kept, weight)[3, 4] == 77


def test_untouched_weights_are_not_read_and_reading_them_does_not_keep_rebuilding(weight, monkeypatch):
    kept = Memo()
    with monkeypatch.context() as patch:
        patch.setattr(memo, "_equal", pytest.fail)
        first = recalled(kept, weight)
        (weight @ weight).sum().backward()
        assert recalled(kept, weight) is first
    results = []
    for _ in range(3):
        weight.detach().numpy()
        results.append(recalled(kept, weight))
    assert results[0] is results[1] is results[2]
