"""A recurrent layer as an ONNX Scan."""

from collections.abc import Callable

from onnx import TensorProto, helper

from cimc.emit.builder import Builder


def scan(op: Builder, body: Builder, cell: str, gates: str, state: str, product: Callable[[str], str]) -> str:
    """The states as [step, batch, size]. `product` multiplies a [1, batch, size] hidden state, in `body`."""
    before, given = body.prefix + "state", body.prefix + "gates"
    hidden, memory = _split(body, before, 2) if cell == "lstm" else (before, "")
    own = body.Squeeze(product(body.Unsqueeze(hidden, [0])), [0])
    if cell == "lstm":
        input_gate, forget_gate, cell_gate, output_gate = _split(body, body.Add(given, own), 4)
        memory = body.Add(
            body.Mul(body.Sigmoid(forget_gate), memory), body.Mul(body.Sigmoid(input_gate), body.Tanh(cell_gate))
        )
        after = body.Concat(body.Mul(body.Sigmoid(output_gate), body.Tanh(memory)), memory, axis=1)
    elif cell == "gru":
        reset_gate, update_gate, _ = _split(body, body.Sigmoid(body.Add(given, own)), 3)
        new_gate = body.Tanh(body.Add(_split(body, given, 3)[2], body.Mul(reset_gate, _split(body, own, 3)[2])))
        after = body.Add(new_gate, body.Mul(update_gate, body.Sub(hidden, new_gate)))
    else:
        after = (body.Tanh if cell == "rnn_tanh" else body.Relu)(body.Add(given, own))
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in names]
        for names in ((before, given), (after, body.Identity(after)))
    )
    op.constants += body.constants
    graph = helper.make_graph(body.nodes, body.prefix, inputs, outputs)
    return op.Identity(op.Scan(state, gates, body=graph, num_scan_inputs=1, outputs=2)[1])


def _split(op: Builder, value: str, parts: int) -> list[str]:
    return op.Split(value, axis=1, num_outputs=parts, outputs=parts)
