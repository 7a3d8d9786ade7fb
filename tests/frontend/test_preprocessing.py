import subprocess
import sys

import numpy as np
import pytest

from cimc.errors import CimcError
from cimc.inputs.preprocessing import Preprocessing, Resize, Tokenizer
from cimc.inputs.specs import InputSpec

COLOUR = InputSpec(name="x", shape=(2, 3, 4, 5))
PIXELS = np.arange(120, dtype=np.uint8).reshape(COLOUR.shape)
UNIT = Preprocessing().with_normalize("unit")


def test_imports_no_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, cimc.inputs.preprocessing; sys.exit('torch' in sys.modules)"], check=True
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("none", [0, 20, 40]),
        ("Unit", [0, 20 / 255, 40 / 255]),
        ("0.5:0.25", [-2, 80 / 255 - 2, 160 / 255 - 2]),
        ("0, 0.5, 1:2", [0, 10 / 255 - 0.25, 20 / 255 - 0.5]),
        ("imagenet", [-0.485 / 0.229, (20 / 255 - 0.456) / 0.224, (40 / 255 - 0.406) / 0.225]),
    ],
)
def test_normalisation(text, expected):
    prepared = Preprocessing().with_normalize(text).prepare(PIXELS, COLOUR)
    assert prepared.dtype == np.float32
    assert prepared[0, :, 0, 0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cifar", "cannot read"),
        ("0.5", "cannot read"),
        ("0.5:0", "above 0"),
        ("nan:1", "finite"),
        ("0,0:1,1,1", "2 means"),
        ("127:58", "divide MEAN"),
    ],
)
def test_bad_normalize(text, message):
    with pytest.raises(CimcError, match=message):
        Preprocessing().with_normalize(text)


def test_floats_are_only_cast():
    prepared = UNIT.prepare((PIXELS / 32).astype(">f8"), COLOUR)
    assert prepared.dtype == np.float32
    np.testing.assert_array_equal(prepared, PIXELS / 32)


def test_raw_pixels_as_floats_are_refused_where_the_model_is_known_to_take_less():
    with pytest.raises(CimcError, match="holds floats up to 119, and normalised pixels end at 1"):
        UNIT.prepare(PIXELS.astype(float), COLOUR)
    for knows_no_better in (Preprocessing(), Preprocessing().with_normalize("none")):
        np.testing.assert_array_equal(knows_no_better.prepare(PIXELS.astype(float), COLOUR), PIXELS)


def test_layouts():
    np.testing.assert_array_equal(UNIT.prepare(PIXELS.transpose(0, 2, 3, 1), COLOUR), UNIT.prepare(PIXELS, COLOUR))
    grey = InputSpec(name="x", shape=(2, 1, 4, 5))
    for array in (PIXELS[:, 0], PIXELS[:, 0, :, :, None], PIXELS[:, 0].reshape(2, 20)):
        np.testing.assert_array_equal(UNIT.prepare(array, grey), UNIT.prepare(PIXELS[:, :1], grey))
    assert UNIT.prepare(PIXELS, InputSpec(name="x", shape=(2, 60))).shape == (2, 60)


@pytest.mark.parametrize(
    ("preprocessing", "array", "spec", "message"),
    [
        (Preprocessing(), PIXELS, COLOUR, "--normalize"),
        (UNIT, PIXELS.astype(np.uint16) * 9, COLOUR, "not 8-bit"),
        (UNIT.with_normalize("0,0:1"), PIXELS, COLOUR, "2 channels"),
        (UNIT, np.full(COLOUR.shape, np.nan), COLOUR, "NaN"),
        (UNIT, np.full(COLOUR.shape, 1e300), COLOUR, "infinite"),
        (UNIT, PIXELS[:, :2], COLOUR, r"takes \[2,3,4,5\]"),
        (UNIT, PIXELS.transpose(0, 2, 3, 1), InputSpec(name="x", shape=(2, 60)), "has shape"),
        (UNIT, PIXELS.astype(str), COLOUR, "real numbers"),
        (UNIT, np.array([[0.5]]), InputSpec(name="ids", dtype="int64", shape=(1, 1)), "not int64"),
    ],
)
def test_refusals(preprocessing, array, spec, message):
    with pytest.raises(CimcError, match=message):
        preprocessing.prepare(array, spec)


def test_survives_json():
    full = Preprocessing(resize=Resize(size=(4, 5), crop=(3, 3)), tokenizer=Tokenizer(definition="{}"), classes=("a",))
    full = full.with_normalize("imagenet")
    assert Preprocessing.model_validate_json(full.model_dump_json()) == full
