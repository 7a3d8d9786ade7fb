"""The file that `compile --layers` takes, as people leave it."""

import pytest
from support import assert_refused

from cimc import CimcWarning
from cimc.passes.plan.overrides import rules_in_file


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "layers.toml is empty"), ("[fc]\ninput_bits =\xa06\n", r"which reads 'input_bits =\\xa06'")],
)
def test_a_file_that_cannot_be_meant_is_refused(tmp_path, text, message):
    (tmp_path / "layers.toml").write_text(text, encoding="utf-8")
    assert_refused(message, rules_in_file, tmp_path / "layers.toml", ())


def test_a_table_without_keys_gets_a_note(tmp_path):
    (tmp_path / "layers.toml").write_text("[block.fc1]\ninput_bits = 6\n[block.fc2]\n")
    with pytest.warns(CimcWarning, match=r"\[block.fc2\] has no keys"):
        assert [pattern for pattern, _ in rules_in_file(tmp_path / "layers.toml", ())] == ["block.fc1"]
