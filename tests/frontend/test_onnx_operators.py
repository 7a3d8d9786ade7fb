"""The operators, against the cases that ONNX itself publishes."""

import re
import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import cimc
from cimc.frontend.onnx_import.operators import OPERATORS

# What may stop a case: an option that is refused by name, or a file that ONNX Runtime or cimc does not take at all.
REFUSALS = ("which cimc does not import", "ONNX Runtime cannot")
# Pads that crop past the other end, a resize to one pixel, the order of ties, and a squeeze of the batch itself.
LEFT_OUT = "negative_pad|sizes_linear_pytorch_half_pixel|top_k_same_values|test_squeeze$"
BATCH_STAYS_FIXED = "attention|rotary|matmul_1d"  # their constants have a batch of their own, or a vector is a matrix


def published_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [case for case in cases if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in OPERATORS]


def with_one_input(case):
    """The model, whose other inputs have become constants, as they are in a real file; and that input."""
    model, arrays = onnx.ModelProto(), case.data_sets[0][0]
    model.CopyFrom(case.model)
    for value, array in list(zip(model.graph.input, arrays, strict=True))[1:]:
        tensor = array if isinstance(array, onnx.TensorProto) else numpy_helper.from_array(np.asarray(array))
        tensor.name = value.name
        model.graph.initializer.append(tensor)
    del model.graph.input[1:]
    model.opset_import[0].version, model.ir_version = int(np.clip(model.opset_import[0].version, 13, 25)), 12
    return model, arrays[0]


def for_one_sample(model):
    """The same operator in a file with a fixed batch of 1, which hides that axis from it."""
    (given,), (node,) = model.graph.input, model.graph.node
    sizes = [dim.dim_value for dim in given.type.tensor_type.shape.dim]
    nodes = [helper.make_node("Reshape", ["sample", "own_sizes"], [given.name]), node]
    nodes += [helper.make_node("Unsqueeze", [each.name, "zero"], [f"{each.name}!"]) for each in model.graph.output]
    constants = [
        numpy_helper.from_array(np.array(*each), name)
        for name, each in (("own_sizes", (sizes, "int64")), ("zero", ([0],)))
    ]
    graph = helper.make_graph(
        nodes,
        "wrapped",
        [helper.make_tensor_value_info("sample", given.type.tensor_type.elem_type, [1, *sizes])],
        [helper.make_empty_tensor_value_info(f"{each.name}!") for each in model.graph.output],
        [*model.graph.initializer, *constants],
    )
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def outputs_of(module, x):
    with torch.no_grad():
        result = module(torch.tensor(x))
    return list(result.values()) if isinstance(result, dict) else [result]


def is_plain(array):
    return isinstance(array, np.ndarray) and array.dtype.name in ("float32", "int64", "int32", "bool") and array.size


@pytest.mark.slow
def test_each_published_case_is_right_or_refused_by_name():
    right = set()
    for case in published_cases():
        inputs, wanted = case.data_sets[0]
        if re.search(LEFT_OUT, case.name) or not all(map(is_plain, (inputs[0], *wanted))):
            continue
        model, x = with_one_input(case)
        try:
            module = cimc.import_model(model)
        except cimc.CimcError as error:
            assert any(refusal in str(error) for refusal in REFUSALS), case.name
            continue
        for ours, theirs in zip(outputs_of(module, x), wanted, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=case.name)
        if not re.search(BATCH_STAYS_FIXED, case.name):
            found = outputs_of(cimc.import_model(for_one_sample(model)), np.stack([x, x]))
            for ours, theirs in zip(found, wanted, strict=True):
                np.testing.assert_allclose(ours, np.stack([theirs, theirs]), rtol=1e-3, atol=1e-4, err_msg=case.name)
        right.add(model.graph.node[0].op_type)
    assert len(right) > 0.85 * len(OPERATORS)
