"""Which samples a run sets aside. Each sample here holds its own number, in its inputs and as its label."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import cimc
from cimc.data.batches import batches_of
from cimc.training import stages
from cimc.training.held_out import split
from cimc.training.run import Run

NUMBERS = torch.arange(400.0)
X, Y = NUMBERS[:, None].repeat(1, 3), NUMBERS[:, None]


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(3) / 2, y


class Reshuffled:
    def __len__(self):
        return 20

    def __iter__(self):
        return ((X[rows], Y[rows]) for rows in torch.randperm(400).split(20))


@pytest.fixture(scope="module")
def compiled():
    return cimc.compile(nn.Linear(3, 1), "chipB", data=[X])


def numbers_in(batches):
    return {int(number) for inputs in batches for number in inputs[0][:, 0]}


def from_file(model, folder):
    np.savez(folder / "data.npz", x=X.numpy(), y=Y.numpy())
    return cimc.read_data(model, folder / "data.npz")


FORMS = {
    "a file": from_file,
    "one batch": lambda *_: [(X, Y)],
    "a sorted list": lambda *_: list(zip(X.split(50), Y.split(50), strict=True)),
    "a generator without labels": lambda *_: (x for x in X.split(50)),
    "a loader that shuffles and augments": lambda *_: DataLoader(Jittered(X, Y), 50, shuffle=True),
    "an iterable that shuffles": lambda *_: Reshuffled(),
}


@pytest.mark.parametrize("form", FORMS)
def test_held_out_samples_are_neither_trained_nor_calibrated_on(compiled, tmp_path, monkeypatch, form):
    model, used, scored = copy.deepcopy(compiled), [], []
    model.provenance.calibration = "normal"  # so that the run calibrates again
    step, sample = Run.step, stages.calibration_batches

    def spy_on_sample(*arguments, **options):
        batches = sample(*arguments, **options)
        used.extend(inputs for inputs, _ in batches)
        return batches

    def spy_on_split(*arguments):
        parts = split(*arguments)
        scored.extend(inputs for inputs, _ in parts.scored)
        return parts

    monkeypatch.setattr(Run, "step", lambda run, labelled: (used.append(labelled[0]), step(run, labelled)))
    monkeypatch.setattr(stages, "calibration_batches", spy_on_sample)
    monkeypatch.setattr("cimc.api.trainer.split", spy_on_split)
    outcome = cimc.train(model, FORMS[form](model, tmp_path), epochs=2).outcome
    held_out = numbers_in(scored)
    assert (outcome.samples, outcome.scored_on, len(held_out)) == (40, "held-out", 40)
    assert numbers_in(used) == set(range(400)) - held_out and min(held_out) < 100 and max(held_out) > 300


def test_a_loader_keeps_to_its_own_sampler_and_to_its_length(compiled):
    loader = DataLoader(TensorDataset(X, Y), 1, sampler=SubsetRandomSampler(range(200)))
    parts = split(loader, None, compiled.signature, 0.1)
    trained = [inputs for inputs, _ in batches_of(parts.training, compiled.signature, 0)]
    held_out = numbers_in(inputs for inputs, _ in parts.scored)
    assert len(trained) == len(parts.training) == 200 and len(held_out) == 20
    assert numbers_in(trained) == set(range(200)) - held_out


def test_the_order_and_repeats_of_the_data_do_not_change_what_is_held_out(compiled):
    found = [split(data, None, compiled.signature, 0.1).scored for data in ([X], [*X.flip(0).split(7), X])]
    assert torch.equal(*(torch.cat([inputs[0] for inputs, _ in batches]) for batches in found))


def test_a_fixed_batch_size_is_held_out_in_whole_batches(tmp_path):
    class Fixed(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(8, 3))

    model = cimc.compile(Fixed(3, 1), "chipB", data=list(X.split(8)))
    for data in (list(X.split(8)), from_file(model, tmp_path), DataLoader(X, 8, shuffle=True)):
        parts = split(data, None, model.signature, 0.1)
        trained = numbers_in(inputs for inputs, _ in batches_of(parts.training, model.signature, 8))
        assert [len(inputs[0]) for inputs, _ in parts.scored] == [8] * 5
        assert trained == set(range(400)) - numbers_in(inputs for inputs, _ in parts.scored)


def test_nothing_is_held_out_beside_val_or_from_a_handful_or_at_a_share_of_0(compiled):
    for data, val, share, source in (
        ([X], [X[:9]], 0.1, "val"),
        ([X[:5]], None, 0.1, "training"),
        ([X], None, 0, "training"),
    ):
        parts = split(data, val, compiled.signature, share)
        assert parts.training is data and parts.source == source
        assert numbers_in(inputs for inputs, _ in parts.scored) == numbers_in([val or data])
