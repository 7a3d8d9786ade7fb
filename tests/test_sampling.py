"""What calibration draws from the data, and what it leaves for scoring."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_refused, relative_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cimc
from cimc.data.batches import batches_of, calibration_batches
from cimc.data.dataset import make_dataset
from cimc.data.splits import set_aside
from cimc.inputs.preprocessing import Preprocessing


@pytest.fixture(scope="module")
def signature():
    return cimc.compile(nn.Linear(1, 2), "digital", torch.randn(4, 1), stop_after="capture").signature


def numbered(count):
    return torch.arange(count, dtype=torch.float32)[:, None]


def values(data, signature):
    return [int(value) for (x,), _ in batches_of(data, signature, 50) for value in x]


def test_order_and_batching_do_not_change_the_build():
    module = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    x = torch.randn(2048, 8) * torch.logspace(-2, 0, 2048)[:, None]
    forms = [[x], iter(x.flip(0).split(7)), DataLoader(x, batch_size=100, shuffle=True)]
    with torch.no_grad():
        first, *others = (cimc.compile(module, "chipB", data=form)(x) for form in forms)
        assert relative_error(first, module(x)) < 0.05
    assert all(torch.equal(first, other) for other in others)


def test_the_first_batch_is_from_all_over_and_keeps_its_labels(signature):
    x = numbered(5000)
    batches = calibration_batches(list(zip(x.split(100), x.long().flatten().split(100), strict=True)), signature)
    (first,), labels = batches[0]
    assert [len(batch[0]) for batch, _ in batches] == [64] * 8
    assert torch.histc(first, 4, 0, 5000).min() >= 6
    assert torch.equal(first.flatten().long(), labels)


def test_copies_of_a_sample_count_as_often_as_they_occur(signature):
    x = torch.cat([torch.zeros(3000, 1), numbered(1000) + 1])
    drawn = torch.cat([batch[0] for batch, _ in calibration_batches([x], signature)])
    assert (drawn == 0).float().mean() == pytest.approx(0.75, abs=0.06)


def test_a_long_loader_is_sampled_without_reading_it_all(signature):
    class Counting(TensorDataset):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    dataset = Counting(numbered(100_000))
    drawn = torch.cat([batch[0] for batch, _ in calibration_batches(DataLoader(dataset, 32), signature)])
    assert dataset.reads == 512 and torch.histc(drawn, 4, 0, 100_000).min() > 90


def test_an_endless_generator_is_left_with_a_warning(signature):
    endless = (numbered(4096) + 4096 * step for step in itertools.count())
    with pytest.warns(UserWarning, match="first 131,072 samples"):
        drawn = torch.cat([batch[0] for batch, _ in calibration_batches(endless, signature)])
    assert len(drawn) == 512 and drawn.max() > 120_000


def test_the_steps_of_a_sequence_are_not_shuffled():
    sequences = [torch.randn(12, 3, 4) for _ in range(3)]
    signature = cimc.compile(nn.LSTM(4, 5), "digital", data=sequences, stop_after="capture").signature
    drawn = [batch[0] for batch, _ in calibration_batches(sequences, signature)]
    assert sorted(each.tolist() for each in drawn) == sorted(each.tolist() for each in sequences)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden, self.head = nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.embedding.weight.data[0] *= 30  # the padding token

    def forward(self, input_ids, attention_mask):
        shown = attention_mask[..., None]
        return self.head((self.hidden(self.embedding(input_ids)) * shown).sum(1) / shown.sum(1))


def padded(sentences, length=None, side="right"):
    ids = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_side=side)
    ids = nn.functional.pad(ids, [0, (length or ids.shape[1]) - ids.shape[1]])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def test_padding_does_not_change_the_build():
    """The search is left out: it weighs energy, which is counted at the example's length."""
    module, sentences = Pooled().eval(), [torch.randint(1, 50, (3 + index % 6,)) for index in range(60)]
    forms = [
        [padded(sentences, 48)],
        [padded(sentences[start : start + 4]) for start in range(0, 60, 4)],
        [padded(sentences, side="left")],
    ]
    call = padded(sentences)
    with torch.no_grad():
        first, *others = (cimc.compile(module, "chipB", data=form, copies=False)(**call) for form in forms)
        assert relative_error(first, module(**call)) < 0.05
    assert all(torch.equal(first, other) for other in others)


def test_what_is_set_aside_is_not_scored(signature):
    x = numbered(200)
    dataset = make_dataset({"input": x.numpy()}, np.arange(200) % 2, signature.inputs, Preprocessing())
    forms = [dataset, [x], iter(x.flip(0).split(9)), DataLoader(x, batch_size=16, shuffle=True)]
    chosen = []
    for form in forms:
        aside, rest = set_aside(form, signature)
        chosen.append(sorted(values(aside, signature)))
        assert len(chosen[-1]) == 40 and sorted(values(rest, signature) + chosen[-1]) == list(range(200))
        assert len(values(rest, signature)) == 160  # it can be read again
    assert chosen[1] == chosen[2] == chosen[3]
    (inputs,), labels = set_aside(dataset, signature, most=10)[0].batch(np.arange(10))
    assert torch.equal(inputs.flatten().long() % 2, labels)
    assert_refused("too little", set_aside, [x[:1]], signature)
