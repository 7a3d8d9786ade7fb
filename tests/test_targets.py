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


def table_target(tmp_path, table):
    (tmp_path / "errors.csv").write_text(table, encoding="utf-8")
    return target_file(tmp_path, 'base = "chipA"\ndevice.table = "errors.csv"').target


@pytest.mark.parametrize(
    "table",
    [
        "conductance,sigma\n5,0.25\n50,1\n",
        "conductance (uS),sigma (nS)\n5,250\n50,1000\n",
        "Conductance [mS];Sigma / µS\n0,005;0,25\n0,05;1\nTotal;1,25\n",
        "conductance_S,sigma_nS,mean (μS)\n5e-6,250,0\n5e-5,1000,0\n",
        "conductance (uS),sigma\n5,0.25\n50,1\n",
    ],
)
def test_the_units_of_an_error_table_are_converted(tmp_path, table):
    points = table_target(tmp_path, table).device.table
    assert [*points[0], *points[1]] == pytest.approx([0.1, 0.005, 0, 1, 0.02, 0])


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("conductance (uS),sigma (%),mean (uS)", "sigma is in %"),
        ("conductance,sigma_rel,mean", "sigma is in rel"),
        ("conductance (uS),sigma (kOhm),mean (uS)", r"cannot convert sigma \(kohm\)"),
        ("conductance,sigma (nS),mean (nS)", r"cannot convert sigma \(ns\)"),
        ("conductance (uS),sigma (nS),mean", r"cannot convert mean \(no unit\)"),
    ],
)
def test_units_that_leave_doubt_are_refused_by_name(tmp_path, header, message):
    with pytest.raises(CimcError, match=message):
        table_target(tmp_path, f"{header}\n5,2,0\n50,1,0\n")


def test_a_device_model_replaces_inherited_programming_noise(tmp_path):
    def programming(text):
        return target_file(tmp_path, f'base = "chipA"\n{text}').target.noise.programming

    assert table_target(tmp_path, "conductance,sigma\n50,1\n").noise.programming == 0
    assert programming('device.model = "rram"') == 0
    assert programming('device.model = "rram"\nnoise.programming = 0.01') == 0.01
    assert programming("device.stuck_low = 0.01") == 0.05


def test_all_errors_in_force_are_listed(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    device = 'model = "pcm"\nage = "1h"\nstuck_low = 0.005\nstuck_high = 0.001\n'
    device += "ir_drop = 1e-6\nadc_offset = 2\nadc_gain = 0.03"
    (tmp_path / "all.toml").write_text(f'base = "chipA"\nnoise.programming = 0.02\n[device]\n{device}')
    listed = "pcm at 1 h, programming 2%, stuck low 0.5%, stuck high 0.1%, read 4, IR drop 1e-06, ADC offset 2"
    assert f"{listed}, ADC gain 3%" in cli("targets", "all.toml")[1]
