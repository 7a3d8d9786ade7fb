import pytest
import torch
from support import assert_engines_equal, layers_of, lossless, relative_error
from torch import nn

import cimc

# For an input of [batch, position, 2, 4]: the equation, the shapes of its weights, and how many become layers.
PRODUCTS = {
    "matrix": ("bthd,de->bthe", [(4, 3)], 1),
    "implicit": ("...d, ed", [(3, 4)], 1),
    "heads joined": ("bthd,hde->bet", [(2, 4, 3)], 1),
    "heads made": ("...d,dke->k...e", [(4, 2, 3)], 1),
    "by head": ("bthd,hde->bthe", [(2, 4, 3)], 1),
    "vector": ("bthd,d->bth", [(4,)], 1),
    "low rank": ("bthd,dr,re->bthe", [(4, 2), (2, 3)], 2),
    "summed afterwards": ("bthd,de->be", [(4, 3)], 1),
    "elementwise": ("bthd,hd->bthd", [(2, 4)], 0),
    "diagonal": ("bthd,dd->bth", [(4, 4)], 0),
}


class Einsums(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.equations = [PRODUCTS[name][0] for name in names]
        shapes = [PRODUCTS[name][1] for name in names]
        self.weights = nn.ModuleList(nn.ParameterList(map(torch.randn, each)) for each in shapes)

    def forward(self, x):
        return [torch.einsum(equation, x, *each) for equation, each in zip(self.equations, self.weights, strict=True)]


def test_weights_in_an_einsum_become_layers_that_train_as_they_did():
    module, x = Einsums(PRODUCTS), torch.randn(3, 7, 2, 4)
    model = cimc.compile(module, "chipA", torch.randn(2, 5, 2, 4), stop_after="canonicalize")
    assert len(layers_of(model)) == sum(count for _, _, count in PRODUCTS.values()) and not model.provenance.notes
    assert layers_of(model)[0].name == "weights.0.0"
    for each in (module, model):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        sum(output.square().mean() for output in each.train()(x)).backward()
        optimizer.step()
    torch.testing.assert_close(model(x), module(x))


def test_ties_stay_and_tables_that_are_no_weights_stay_on_the_host():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.offsets = nn.Embedding(9, 4), nn.Parameter(torch.randn(5, 4))
            self.by_head = nn.Parameter(torch.randn(2, 2, 2))
            self.register_buffer("neighbours", torch.rand(3, 3))

        def forward(self, tokens):
            x = torch.einsum("btd,ts->bsd", self.words(tokens), self.neighbours)
            relative = torch.einsum("btd,tsd->bts", x, self.offsets[torch.arange(3)[:, None] - torch.arange(3)])
            heads = torch.einsum("bhd,hde->bhe", x[:, 0].unflatten(1, (2, 2)), self.by_head)
            return torch.einsum("btd,vd->btv", x, self.words.weight), relative, heads

    module, tokens = Mixed(), torch.randint(9, (4, 3))
    model = cimc.compile(module, "chipA", tokens, stop_after="canonicalize")
    assert [layer.name for layer in layers_of(model)] == ["by_head", "words"] and not model.provenance.notes
    assert len(list(model.parameters())) == 3 and len(cimc.summary(model)["host_products"]) == 2
    torch.testing.assert_close(model(tokens), module(tokens))


@pytest.mark.slow
def test_they_run_on_arrays_with_the_same_bits_in_every_engine(tmp_path):
    module, x = Einsums(["heads joined", "heads made", "by head"]), torch.randn(16, 5, 2, 4)
    model = cimc.compile(module, lossless(), data=[x], copies=False, quick=True)
    assert [layer["placed"] for layer in cimc.summary(model)["layers"]] == ["array"] * 3
    assert all(relative_error(*pair) < 0.05 for pair in zip(model.eval()(x), module(x), strict=True))
    assert_engines_equal(model, tmp_path, x, torch.randn(1, 9, 2, 4))
