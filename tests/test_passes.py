import copy
from dataclasses import dataclass

import pytest
import torch
from support import Residual, chip, layers_of, mlp, relative_error, settled, small_arrays
from torch import nn
from torch.nn import functional as F

import cimc
from cimc import CimcError
from cimc.backends import Backend
from cimc.ir.graph import Stage
from cimc.ir.mapping import schedule
from cimc.ir.printing import graph_text
from cimc.ops.ranges import channel_ranges, tensor_range
from cimc.pipeline.passes import Pass


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    torch.manual_seed(0)
    x, folder = torch.randn(32, 3, 8, 8), tmp_path_factory.mktemp("dumps")
    module = settled(Residual(), x)
    (folder / "07-mine.ir").write_text("not from cimc")
    model = cimc.compile(module, small_arrays(), data=[x], dump_dir=folder, copies=False)
    return module, model, x, {each.name: each.read_text() for each in folder.iterdir()}


def calls(text):
    return [line.split(" = ")[1].split("(")[0] for line in text.splitlines() if line.startswith("  %") and "(" in line]


def test_the_ir_after_each_pass(dumped):
    texts = dumped[3]
    assert calls(texts["01-canonicalize.ir"])[:3] == ["conv2d", "batch_norm", "aten.relu"]
    assert "lgvr=" in texts["02-sensitivity.diff"] and "input_bits=8 weight_bits=4" in texts["02-sensitivity.ir"]
    # The quantizer between two layers takes the ReLU's place. The add's operands and the output get none.
    assert " ".join(calls(texts["04-fake-quant.ir"])) == (
        "quantize conv2d batch_norm aten.relu quantize conv2d batch_norm quantize conv2d batch_norm "
        "aten.add.Tensor aten.relu aten.adaptive_avg_pool2d aten.flatten.using_ints quantize linear"
    )
    assert "+  %conv1 = cim.conv2d(" in texts["09-lower.diff"]
    assert "weights=[8x72] kernel=3x3 padding=1x1 bias tiles=5x1" in texts["10-tile.ir"]
    assert " ".join(calls(texts["11-fold-gains.ir"])) == (
        "quantize cim.conv2d aten.relu rescale cim.conv2d cim.conv2d "
        "aten.add.Tensor aten.relu average aten.flatten.using_ints rescale cim.linear"
    )
    assert "rescale: batch_norm bn1 -> u" in texts["11-fold-gains.ir"] and texts["07-mine.ir"] == "not from cimc"


def test_errors_against_float_are_as_measured(dumped):
    module, model, x, texts = dumped
    errors = [float(line.split("\t")[1]) for line in texts["errors.tsv"].splitlines()[1:]]
    assert errors[:4] == [0] * 4 and errors[4] > 0 and errors[8] == errors[9] == errors[10] > 0
    assert errors[-1] == pytest.approx(relative_error(model(x), module(x)), abs=1e-5)


def test_compiling_is_deterministic_and_leaves_the_random_state(dumped):
    module, model, x, _ = dumped
    state = torch.get_rng_state()
    assert graph_text(cimc.compile(module, small_arrays(), data=[x], copies=False).graph) == graph_text(model.graph)
    assert torch.equal(state, torch.get_rng_state())


def test_the_operands_of_an_add_share_a_scale(dumped):
    stem, _, conv2, _ = layers_of(dumped[1])
    assert stem.rescale.fraction_bits == conv2.rescale.fraction_bits > 8


def test_correcting_batch_norm_brings_the_output_nearer_to_float(dumped):
    from dataclasses import replace

    class Uncorrected(Backend):
        def passes(self, standard):
            return standard.replaced(
                "fold-gains", replace(standard[standard.position("fold-gains")], correct_norms=False)
            )

    module, model, x, _ = dumped
    plain = cimc.compile(module, Uncorrected(small_arrays()), data=[x], copies=False)
    assert relative_error(model(x), module(x)) < relative_error(plain(x), module(x))


def deep():
    module = nn.Sequential(*(part for _ in range(5) for part in (nn.Linear(8, 8), nn.ReLU())))[:-1].eval()
    module[4].weight.data /= 30  # with the next layer making up for it, this one's gradient is large
    module[4].bias.data /= 30
    module[6].weight.data *= 30
    return module


def test_lgvr_equals_autograd_and_chooses_the_widths():
    module, data = deep(), [(torch.randn(48, 8), torch.randint(8, (48,)))]
    weights = [each.weight for each in module[::2]]
    variances = sum(
        torch.stack([each.var(correction=0) for each in torch.autograd.grad(F.cross_entropy(module(x), y), weights)])
        for x, y in data
    )
    layers = cimc.summary(cimc.compile(module, "chipA", data=data, copies=False))["layers"]
    assert [each["lgvr"] for each in layers] == pytest.approx((variances / variances.mean()).tolist(), rel=1e-3)
    assert [each["input_bits"] for each in layers] == [8, 4, 6, 4, 8]
    layers = cimc.summary(
        cimc.compile(module, "chipA", data=data, input_bits=3, weight_bits=2, widest_last=False, copies=False)
    )["layers"]
    assert [(each["input_bits"], each["weight_bits"]) for each in layers] == [(8, 4)] + [(3, 2)] * 4


def test_insensitive_layers_go_without_quantizers_where_the_target_allows():
    skipping = chip("digital", precision={name: {"low": "float"} for name in ("weight_bits", "input_bits")})
    layers = cimc.summary(cimc.compile(deep(), skipping, data=[torch.randn(16, 8)]))["layers"]
    assert [each["weight_bits"] for each in layers] == [each["input_bits"] for each in layers] == [8, None, 8, None, 8]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.a, self.b, self.c, self.last = (nn.Linear(8, 8) for _ in range(5))

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.a(x) + self.b(x) + self.c(x))


def test_a_shared_value_takes_the_widest_width_and_branches_run_together():
    module = Branches()
    module.a.weight.data.normal_()
    model = cimc.compile(module, "chipA", data=[torch.randn(8, 8)], threshold=0, layers={"c": {"input_bits": 2}})
    _, a, b, c, _ = layers_of(model)
    assert a.source is b.source and (a.source.bits, c.source.bits) == (6, 2)
    assert [[node.name for node in stage] for stage in schedule(model.graph)] == [["first"], ["a", "b", "c"], ["last"]]


def test_pins_from_a_file(tmp_path):
    text = '["*"]\r\ninput_bits = 5\r\n[stem.0]\r\nadc_level = 7\r\ndac_level = 2\r\ncopies = 3\r\n'
    text += '[conv2]\r\nplaced = "digital"\r\n'
    (tmp_path / "layers.toml").write_text(text, encoding="utf-8-sig")
    model = cimc.compile(
        Residual(), "chipA", data=[torch.randn(4, 3, 6, 6)], layers=tmp_path / "layers.toml", digital="f?"
    )
    layers = cimc.summary(model)["layers"]
    assert [(each["input_bits"], each["reason"]) for each in layers] == [(5, "")] * 2 + [
        (None, "kept digital by the user")
    ] * 2
    (tile,) = layers_of(model)[0].tiles()
    assert (tile.dac_level, tile.adc_level, tile.copies) == (2, 7, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"digital": ["33"]}, r"sensitivity: no layer matches 33\nhint: did you mean 3"),
        ({"weight_bits": 8}, "--weight-bits is 8, and chipA takes 1 to 4"),
        ({"layers": {"0": {"input_bits": 9}}}, "input_bits is 9"),
        ({"layers": {"0": {"input_bits": "6"}}}, r"\[0\]: input_bits is '6'"),
        ({"layers": {"0": {"input_bits": "float"}}}, "an array cannot take"),
        ({"layers": {"0": {"weight_bit": 3}}}, "did you mean weight_bits"),
        ({"layers": {"input_bits": 3}}, "outside any table"),
        ({"layers": {"0": {"adc_level": 70}}}, "no adc_level 70"),
        ({"layers": {"0": {"copies": 49}}}, "tile: 0 is pinned to 49 copies, and an array holds 48"),
        ({"layers": {"0": {"copies": 2}}, "target": "digital"}, "digital has no arrays"),
        (
            {"target": small_arrays(array={"per_chip": 3, "max_chips": 1}), "layers": {"*": {"placed": "array"}}},
            "tile: 3 needs 2 arrays, and chipA has 1 left",
        ),
        ({"stop_after": "tiles"}, "did you mean tile"),
        ({"print_after": "lower", "target": "digital"}, "digital has no pass lower"),
        ({"gains": "max"}, "no gain rule"),
        ({"weights_bits": 3}, "did you mean weight_bits"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(CimcError, match=message):
        cimc.compile(mlp(), **{"target": "chipA", "data": [torch.randn(4, 12)]} | options)


def test_least_error_gains_beat_the_maximum_rule_which_never_clamps():
    module, x = nn.Linear(500, 32, bias=False).eval(), torch.randn(64, 500)
    best, widest = (
        cimc.compile(module, "chipA", data=[x], gains=rule, copies=False) for rule in ("least-error", "maximum")
    )
    ideal = copy.deepcopy(best)
    cimc.start_qat(ideal)
    assert relative_error(best(x), ideal(x)) < 0.8 * relative_error(widest(x), ideal(x))
    (tile,) = layers_of(widest)[0].tiles()
    assert tile.dac_level == 4 and tile.adc_level < 4


def test_row_copies_lower_the_noise():
    module, x, errors = nn.Linear(64, 32).eval(), torch.randn(256, 64), []
    for copies in (1, None):
        model = cimc.compile(module, chip(array={"max_copies": copies}, adc={"bits": 8}, noise={"read": 0.0}), data=[x])
        ideal = model(x)
        with cimc.programmed(model):
            errors.append(relative_error(model(x), ideal))
    assert errors[0] / errors[1] > 2.2  # nine copies give 3, less what the ADC adds


def test_ranges_are_near_the_best_of_a_fine_search():
    values = torch.randn(4, 5000) ** 3

    def error(x, bound, noise=0):
        return ((x / bound * 7).round().clamp(-7, 7) * bound / 7 - x).square().mean() + (noise * bound) ** 2

    bounds = torch.linspace(0.5, 60, 200)
    assert error(values, tensor_range([values], 7, True)) < 1.02 * min(error(values, each) for each in bounds)

    def weights_error(row, bound):
        """What is cut off counts four times."""
        return error(row, bound, 0.03) + 3 * (row.abs() - bound * 7.5 / 7).clamp(min=0).square().mean()

    for row, bound in zip(values, channel_ranges(values, 7, 0.03), strict=True):
        assert weights_error(row, bound) < 1.02 * min(weights_error(row, each) for each in bounds)


@dataclass(frozen=True)
class Bypass(Pass):
    name = "bypass"
    needs = leaves = Stage.QUANTIZED

    def run(self, graph, context):
        node = next(each for each in graph.fx.nodes if each.op == "call_module")
        node.replace_all_uses_with(node.args[0])


def test_a_backend_refuses_layers_and_adds_verified_passes():
    class Picky(Backend):
        def refusal(self, layer):
            return "too narrow" if layer.columns < 8 else None

    def with_bypass_at(index):
        return type(
            "Broken", (Backend,), {"passes": lambda self, standard: [*standard[:index], Bypass(), *standard[index:]]}
        )(chip())

    data = [torch.randn(4, 12)]
    assert [each["reason"] for each in cimc.summary(cimc.compile(mlp(), Picky(chip()), data=data))["layers"]] == [
        "",
        "",
        "too narrow",
    ]
    with pytest.raises(
        CimcError, match="bypass: the graph is not valid: the input of 0 does not come from its quantizer"
    ):
        cimc.compile(mlp(), with_bypass_at(4), data=data)
    with pytest.raises(CimcError, match="bypass: it needs a quantized graph, and this one is canonical"):
        cimc.compile(mlp(), with_bypass_at(1), data=data)


def test_without_data_inputs_are_synthesised_at_the_scale_that_batch_norm_remembers():
    x = 40 * torch.randn(256, 12)
    module = settled(mlp(), x)
    model = cimc.compile(module, "chipB", example_inputs=(x[:1],))
    assert cimc.summary(model)["calibration"] == "batchnorm"
    assert relative_error(model(x), module(x)) < 0.1
    assert cimc.summary(cimc.compile(mlp(), "chipB"))["calibration"] == "normal"
