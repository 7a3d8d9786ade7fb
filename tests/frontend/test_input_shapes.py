import pytest
from torch import nn

from cimc.capture.shapes import infer_inputs, parse_input_shapes
from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.zoo.networks import CNN, MLP, ResNet20


@pytest.mark.parametrize("text", ["1,3,32,32", "1x3x32x32", "(1, 3, 32, 32)", "[1,3,32,32]:float", "x=1×3×32×32"])
def test_spellings(text):
    assert parse_input_shapes([text]) == (InputSpec(name="x", shape=(1, 3, 32, 32)),)


def test_names_and_dtypes():
    specs = parse_input_shapes(["ids=1,128:int64", "mask=1x128:bool"])
    assert [(spec.name, spec.dtype) for spec in specs] == [("ids", "int64"), ("mask", "bool")]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([""], "cannot read"),
        (["-1,3"], "cannot read"),
        (["1,0"], "cannot read"),
        (["1,,3"], "cannot read"),
        (["1,3:int46"], "dtype int46"),
        (["1,3", "1,4"], "both for the input x"),
    ],
)
def test_bad_shapes(texts, message):
    with pytest.raises(CimcError, match=message):
        parse_input_shapes(texts)


def flattened(features, *layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 2))


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (MLP(), (1, 784)),
        (CNN(), (1, 1, 28, 28)),
        (flattened(2 * 16 * 16, nn.Conv2d(3, 2, 3, 2, 1)), (1, 3, 32, 32)),
        (flattened(2 * 11 * 11, nn.Conv2d(1, 2, 3)), (1, 1, 13, 13)),
        (flattened(4 * 4, *(nn.Conv2d(1, 1, 3, 2, 1) for _ in range(3))), None),  # 28 and 32 both fit
        (ResNet20(), None),
        (nn.Conv2d(3, 3, 3), None),
        (nn.TransformerEncoderLayer(8, 2, 8), None),
        (nn.Bilinear(2, 2, 2), None),
    ],
)
def test_inference(module, shape):
    specs = infer_inputs(module)
    assert (specs and specs[0].shape) == shape


def test_inference_leaves_the_model_alone():
    module = CNN()
    infer_inputs(module)
    assert module.bn1.training
    assert module.bn1.num_batches_tracked == 0
