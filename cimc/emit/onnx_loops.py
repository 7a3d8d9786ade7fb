"""A recurrent layer as an ONNX Scan."""

from collections.abc import Callable

from onnx import TensorProto, helper

from cimc.emit.builder import Builder


def scan(op: Builder, cell: str, gates: str, state: str, product: Callable[[Builder, str], str]) -> str:
    """The states as [step, batch, size]. `product` writes the nodes that multiply a [1, batch, size] hidden state."""
    body = Builder(op.prefix + "step/")
    before, given = body.prefix + "state", body.prefix + "gates"
    hidden, memory = _split(body, before, 2) if cell == "lstm" else (before, "")
    own = body.Squeeze(product(body, body.Unsqueeze(hidden, [0])), [0])
    if cell == "lstm":
        admit, keep, new, show = _split(body, body.Add(given, own), 4)
        memory = body.Add(body.Mul(body.Sigmoid(keep), memory), body.Mul(body.Sigmoid(admit), body.Tanh(new)))
        after = body.Concat(body.Mul(body.Sigmoid(show), body.Tanh(memory)), memory, axis=1)
    elif cell == "gru":
        reset, keep, _ = _split(body, body.Sigmoid(body.Add(given, own)), 3)
        new = body.Tanh(body.Add(_split(body, given, 3)[2], body.Mul(reset, _split(body, own, 3)[2])))
        after = body.Add(new, body.Mul(keep, body.Sub(hidden, new)))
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
