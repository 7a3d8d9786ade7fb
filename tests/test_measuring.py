"""From a chip's answers to its target, and tuning on one chip."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused, chip, four_classes

import cimc
from cimc.backends import find_backend
from cimc.measuring import fit, measure, write_patterns
from cimc.runtime import Simulator

HIDDEN = {
    "adc": {"divisor": 280.0},
    "noise": {"programming": 0.09, "read": 7.0, "short_term": 0.0},
    "device": {"stuck_low": 0.01, "stuck_high": 0.002, "adc_gain": 0.04, "adc_offset": 0.2, "adc_shift": -0.1},
}
NARROW = {"array": {"columns": 16}}


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns")
    write_patterns(chip(**NARROW), folder)
    measure(folder, Simulator(chip(**NARROW, **HIDDEN), 0))
    return folder


@pytest.fixture
def copied(answered, tmp_path):
    return shutil.copytree(answered, tmp_path / "patterns")


def test_a_hidden_chip_is_recovered_from_its_answers(cli):
    Path("hidden.toml").write_text(
        'base = "chipA"\n'
        + "".join(f"{table}.{key} = {value}\n" for table in HIDDEN for key, value in HIDDEN[table].items())
    )
    assert cli("patterns", "--target", "chipA", "-o", "p")[0] == 0
    assert "fill in the table" in cli("fit", "p")[2]
    assert "simulated" in cli("measure", "p", "--backend", "hidden.toml", "--seed", 1)[1]
    result = json.loads(cli("fit", "p", "-o", "mine.toml", "--json")[1])
    fitted = find_backend("mine.toml")
    for table, values in HIDDEN.items():
        found = getattr(fitted.target, table).model_dump(include=set(values))
        assert found == pytest.approx(values, rel=0.01 if table == "adc" else 0.2)
    assert (fitted.name, fitted.target.name, fitted.target.cost) == ("chipA", "mine", chip().cost)
    errors = result["held_out"]
    assert (
        errors["fitted"] == pytest.approx(errors["measured"], rel=0.05)
        and errors["data_sheet"] < 0.7 * errors["measured"]
    )
    assert 0.5 < len(result["stuck_cells"]) / (16 * 32 * 128 * (0.002 + 0.01 / 2)) < 2


@pytest.mark.parametrize(
    ("base", "noise"),
    [
        ("chipA", {"programming": 0.0, "read": 0.0, "short_term": 0.0}),
        ("chipA", {"programming": 0.05, "read": 2.0, "short_term": 0.05}),
        ("isaac", {"programming": 0.05, "read": 0.5, "short_term": 0.0}),
    ],
)
def test_errors_that_a_chip_lacks_are_not_found(tmp_path, base, noise):
    write_patterns(chip(base, array={"columns": 32}), tmp_path / "p")
    measure(tmp_path / "p", Simulator(hidden := chip(base, array={"columns": 32}, noise=noise), 0))
    fit(tmp_path / "p", tmp_path / "mine.toml")
    fitted = find_backend(tmp_path / "mine.toml").target
    assert fitted.noise.model_dump() == pytest.approx(noise, rel=0.2)
    assert fitted.model_copy(update={"noise": hidden.noise, "name": base, "description": hidden.description}) == hidden


def test_answers_as_a_spreadsheet_saves_them_give_the_same_fit(answered, copied):
    header, *lines = (copied / "answers.csv").read_text().splitlines()
    cells = [line.split(",")[::-1] for line in (header.title(), *sorted(lines))]
    (copied / "answers.csv").write_text(
        "\r\n".join(map(";".join, cells)) + "\r\n;;\r\n", encoding="utf-8-sig", newline=""
    )
    assert fit(copied) == fit(answered)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[1:], "lacks its header"),
        (lambda lines: [*lines, lines[5]], "probe 0, read 4 stands twice"),
        (lambda lines: [*lines, "Total,,3"], "cannot read Total"),
        (lambda lines: [lines[0], "0,0,2.5"], "line 2: cannot read"),
        (lambda lines: [lines[0], "0,0,15"], "the ADC gives -8 to 7"),
        (
            lambda lines: [line for line in lines if not line.split(",")[1].isdigit() or int(line.split(",")[1]) < 256],
            "repeated",
        ),
    ],
)
def test_wrong_answers_are_refused(copied, change, message):
    (copied / "answers.csv").write_text("\n".join(change((copied / "answers.csv").read_text().splitlines())))
    assert_refused(message, fit, copied)


def test_neither_answers_nor_a_users_file_are_overwritten(copied, tmp_path):
    (tmp_path / "mine.toml").write_text("# mine")
    assert_refused("not an empty folder", write_patterns, "chipA", copied)
    assert_refused("holds answers already", measure, copied, Simulator(chip()))
    assert_refused("cimc did not write it", fit, copied, tmp_path / "mine.toml")


class Counting(Simulator):
    writes = 0

    def program(self, array, tile, cells):
        self.writes += tile.layer == "_0"
        super().program(array, tile, cells)


@pytest.mark.slow
def test_later_layers_make_up_for_one_chips_errors(cli):
    module, batches, unseen = four_classes()
    faulty = chip(device={"adc_offset": 0.8, "adc_gain": 0.15}, name="faulty")
    model = cimc.compile(module, faulty, data=batches, copies=False, quick=True)
    cimc.export(model, "b")
    np.savez("data.npz", x=np.concatenate([x for x, _ in batches]))
    assert "per-chip" in cli("tune", "b", "--data", "data.npz", "-o", "tuned", "--seed", 3)[1]
    before, after = (cimc.evaluate(cimc.load(name), unseen, 1, "runtime", 3, name) for name in ("b", "tuned"))
    assert after["mean"] > before["mean"] + 0.02 and after["per_chip"] and not before["per_chip"]
    result = cimc.tune_on_chip(model, batches, driver := Counting(faulty, 3), epochs=1)
    assert result["kept"] and driver.writes == 1
