import pytest

from cimc import CimcError
from cimc.backends import find_backend
from cimc.hardware.target import AnalogTarget


def target_file(tmp_path, text, name="my chip.toml", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return find_backend(tmp_path / name)


def test_a_file_inherits_from_its_base_however_it_was_saved(tmp_path):
    text = 'base = "chipa"\r\n[array]\r\nrows = 64\r\n[adc]\r\nlevels = [8, 2, 4]\r\n'
    target = target_file(tmp_path, text, "Чип 1.TOML", "utf-8-sig").target
    assert (target.name, target.array.rows, target.array.columns, target.adc.levels) == ("Чип 1", 64, 128, (2, 4, 8))


def test_widths_alone_make_a_digital_target(tmp_path):
    widths = '{ low = "float", high = 4, max = 8 }'
    target = target_file(tmp_path, f"[precision]\nweight_bits = {widths}\ninput_bits = {widths}").target
    assert not isinstance(target, AnalogTarget) and target.precision.input_bits.low is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adc.bits = 0", "adc.bits is 0"),
        ("adc.bits = -2", "adc.bits is -2"),
        ("adc.bits = 0.5", "adc.bits is 0.5"),
        ("adc.bits = true", "adc.bits is True"),
        ("array.colums = 4", r"unknown key array.colums\nhint: did you mean columns"),
        ("nois.read = 1", r"unknown key nois\nhint: did you mean noise"),
        ("adc.levels = { first = 9, last = 2 }", "adc.levels"),
        ("adc.levels = []", "adc.levels"),
        ("noise.programming = 5", "noise.programming is 5"),
        ("noise.read = nan", "noise.read"),
        ("precision.input_bits.low = 7", "precision.input_bits: low, high and max must not fall"),
        ('precision.input_bits.low = "float"', "an array takes integers"),
        ("rescale.accumulator_bits = 8", "overflow"),
        ("array.rows = 65536\ncell.bits = 12\ndac.bits = 8\ndac.max_pulse = 255", "overflow"),
        ('name = "../up"', "name is"),
        ("[array", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_by_key(tmp_path, text, message):
    with pytest.raises(CimcError, match=message):
        target_file(tmp_path, f'base = "chipA"\n{text}')


def test_other_refusals(tmp_path):
    with pytest.raises(CimcError, match="precision is missing"):
        target_file(tmp_path, "array.rows = 4")
    with pytest.raises(CimcError, match="not UTF-8"):
        target_file(tmp_path, 'base = "chipA"', encoding="utf-16")
    with pytest.raises(CimcError, match="cannot read"):
        find_backend(tmp_path / "none.toml")
    with pytest.raises(CimcError, match=r"no target digitl\nhint: did you mean digital"):
        find_backend("digitl")
