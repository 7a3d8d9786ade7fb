import copy
import json
import zipfile

import pytest
import torch
from torch import nn

from cimc.errors import CimcError
from cimc.frontend.model_file import load_model


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout())
        self.fc, self.tied = nn.Linear(8, 4), nn.Linear(8, 4)
        self.tied.weight = self.fc.weight
        self.scale = torch.tensor([1.0, 2.0])

    def forward(self, image, power=1, *, mask):
        with torch.no_grad():
            scale = self.scale**power
        flat = self.features(image).view(image.size(0) * 2, -1).view(-1, 8)
        left, right = (self.fc(flat) + self.tied(flat)).chunk(2, dim=1)
        return {"logits": (left * scale).masked_fill(mask, -torch.inf), "best": (right.max(1)[0].float(), None)}


def inputs(count):
    return {"image": torch.randn(count, 1, 4, 4), "mask": torch.rand(count, 2) < 0.5}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Exported in train mode, as happens when eval() is forgotten."""
    model, example, batch = Net(), inputs(3), {0: torch.export.Dim.AUTO}
    program = torch.export.export(
        model, (example["image"], 2), {"mask": example["mask"]}, dynamic_shapes=(batch, None, batch)
    )
    path = tmp_path_factory.mktemp("export") / "net.pt2"
    torch.export.save(program, path)
    return model.eval(), path


def edited(path, folder, record, old, new):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(folder / "edited.pt", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(record):
                assert old.encode() in content
                content = content.replace(old.encode(), new.encode())
            target.writestr(name, content)
    return str(folder / "edited.pt")


def test_an_archive_becomes_an_ordinary_module(exported):
    model, path = exported
    loaded = load_model(str(path), zoo={})
    described = [(spec.name, spec.dtype, spec.shape) for spec in loaded.inputs]
    assert described == [("image", "float32", (3, 1, 4, 4)), ("mask", "bool", (3, 2))]
    module = copy.deepcopy(loaded.module).train().eval()
    assert module.fc.weight is module.tied.weight
    batch = {0: torch.export.Dim.DYNAMIC}
    again = torch.export.export(module, (), inputs(2), dynamic_shapes={"image": batch, "mask": batch}).module()
    x = inputs(5)
    torch.testing.assert_close(again(**x), model(power=2, **x))
    assert module.get_buffer("features.1.num_batches_tracked") == 0


def test_expressions_in_an_archive_are_not_evaluated(exported, tmp_path):
    marker = tmp_path / "ran"
    expression = json.dumps(f"open({str(marker)!r}, 'w') and ")[:-1]
    load_model(edited(exported[1], tmp_path, "model.json", '"expr_str": "', f'"expr_str": {expression}'), zoo={})
    assert not marker.exists()


@pytest.mark.parametrize(
    ("record", "old", "new", "message"),
    [
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true', "pickled object"),
        ("model.json", "torch.ops.aten.linear.default", "torch.load", r"operator torch\.load"),
        ("model.json", "aten.linear.default", "aten.from_file.default", "from_file"),
        ("model.json", '"image"', '"image=print()"', "the name"),
        ("model.json", '"fc.bias"', '"fc.bias)"', "tensor name"),
        ("model.json", '"major": 8', '"major": 9', "version 9"),
        ("model.json", '"user_output"', '"buffer_mutation"', "changes its buffers"),
        ("model.json", '"constant_input"', '"custom_obj"', "input of the kind"),
        ("model.json", '"as_ints"', '"as_complex"', "argument of the kind"),
        ("model.json", '"nodes"', '"modes"', "damaged"),
    ],
)
def test_refusals(record, old, new, message, exported, tmp_path):
    with pytest.raises(CimcError, match=message):
        load_model(edited(exported[1], tmp_path, record, old, new), zoo={})


@pytest.mark.parametrize(
    ("record", "message"), [("serialized_exported_program.json", "old format"), ("net/archive_format", "compiled code")]
)
def test_other_archives(record, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "net.pt2", "w") as archive:
        archive.writestr(record, "")
    with pytest.raises(CimcError, match=message):
        load_model(str(tmp_path / "net.pt2"), zoo={})


def test_weights_without_values(exported, tmp_path):
    path = edited(exported[1], tmp_path, "weights_config.json", '"weight_0"', '"empty"')
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("net/data/weights/empty", "")
    with pytest.raises(CimcError, match="no values for"):
        load_model(path, zoo={})
