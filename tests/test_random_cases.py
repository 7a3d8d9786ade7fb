"""Every engine gives the same bits on random networks and targets. `pytest --cases N` sets how many."""

import numpy as np
import torch
from random_cases import Draw, random_constraints, random_network, random_target
from support import engine_outputs, interpreted

import cimc

ONCE_FAILED = [33, 220, 446]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", sorted({*range(metafunc.config.getoption("cases")), *ONCE_FAILED}))


def test_the_graph_a_loaded_build_the_runtime_and_onnx_runtime_are_equal(tmp_path, seed):
    torch.manual_seed(seed)
    draw = Draw(seed)
    target, (module, x) = random_target(draw), random_network(draw)
    options = {"pack": draw.chance(0.3)}
    if seed % 2:
        target, pins = random_constraints(Draw(seed + 2**32), target)
        options |= pins | ({"budget": "energy=1J"} if seed % 4 == 1 else {})  # that allows several positions a read
    model = cimc.compile(module, target, data=[x], **options)
    with torch.no_grad():
        for name, latent in model.named_parameters():
            if name.endswith(("log_dac", "log_adc")):  # as training would, so that neighbouring tiles differ
                latent += torch.randn_like(latent) / 3
    cimc.export(model, tmp_path)
    unseen = torch.cat([x, 2 * x.std() * torch.randn_like(x)])[: draw(7, 12)]
    outputs = engine_outputs(model, tmp_path, unseen) | {"program": interpreted(tmp_path, unseen.numpy())}
    for name, (found,) in outputs.items():
        np.testing.assert_array_equal(found, outputs["graph"][0], err_msg=name, strict=True)
