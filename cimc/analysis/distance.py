"""How far a model's outputs are from the float model's, without labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cimc.ir.graph import Batch, Graph
from cimc.ir.model import evaluating
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.execution import Chip

_VOCABULARY = 1000  # from this many, the last axis of a sequence is taken for scores
_TEMPERATURE = 2.0  # so that samples of which the model is sure count too
_FAR = 0.2  # of the answers, or of the output's size
_GREATEST_LOGIT = 100  # in the median; larger values are some other quantity
_SHARE_OF_VALUES = 0.02  # scores might be values to match after all
_LEAST_PROBABILITY = 1e-20
_MASKED = 1e8  # values of this size or more stand for a mask
_PIECE = 2**18  # elements
_FIRST_CHIP = 2**33  # far from the seeds that `cimc eval` and training use


def are_scores(output: Tensor) -> bool:
    """Whether an output looks like logits along its last axis."""
    if output.ndim == 2 and output.shape[1] > 1:
        return not output.is_floating_point() or not output.abs().median() > _GREATEST_LOGIT
    return _are_tokens(output)


def _are_tokens(output: Tensor) -> bool:
    return output.ndim == 3 and output.shape[2] >= _VOCABULARY


def are_probabilities(output: Tensor) -> bool:
    """Whether scores have been through a softmax, with which models from Keras usually end."""
    if not (output.is_floating_point() and are_scores(output)):
        return False
    return bool(output.numel() and output.min() >= 0 and ((output.sum(-1) - 1).abs() < 1e-3).all())


def _logits(probabilities: Tensor) -> Tensor:
    logarithms = probabilities.float().clamp(min=_LEAST_PROBABILITY).log()
    return logarithms - logarithms.mean(-1, keepdim=True)


def harm_between(outputs: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
    """The measure that the passes minimise: half the relative squared error and, for scores, the KL divergence."""
    pairs = zip(outputs, wanted, strict=True)
    harms = [_harm(ours.float(), theirs) for ours, theirs in pairs if theirs.is_floating_point() and theirs.numel()]
    return sum(harms, outputs[0].new_zeros((), dtype=torch.float32))


def _harm(ours: Tensor, theirs: Tensor) -> Tensor:
    if are_probabilities(theirs):
        ours, theirs = _logits(ours), _logits(theirs)
    if _are_tokens(theirs):  # unsoftened, or the vocabulary's long tail would take the weight
        return _divergence(ours, theirs, 1.0)
    weights = _weights(theirs)
    squared = ((ours - theirs).where(weights > 0, 0) * weights).square().sum() / 2
    return _divergence(ours, theirs, _TEMPERATURE) + _SHARE_OF_VALUES * squared if are_scores(theirs) else squared


def random_direction(output: Tensor) -> Tensor:
    """A gradient for a float output. Its product with a small error has twice that error's harm as its mean square."""
    output = output.detach()
    if are_probabilities(output):
        direction = random_direction(_logits(output))
        return (direction - direction.mean(-1, keepdim=True)) / output.clamp(min=_LEAST_PROBABILITY)
    if _are_tokens(output):  # drawing the answers gives the same covariance, with far fewer random numbers
        shares = output.softmax(-1).nan_to_num_(1).flatten(0, 1)
        drawn = torch.searchsorted(running := shares.cumsum(1), torch.rand_like(shares[:, :1]) * running[:, -1:])
        return shares.scatter_add_(1, drawn, -torch.ones_like(shares[:, :1])).div_(len(shares) ** 0.5).view_as(output)
    direction = torch.randn_like(output) * _weights(output)
    if not are_scores(output):
        return direction
    shares = (output / _TEMPERATURE).softmax(-1).nan_to_num(0)
    draws = shares.sqrt() * torch.randn_like(shares)
    centred = (draws - shares * draws.sum(-1, keepdim=True)) / len(shares) ** 0.5
    return centred + _SHARE_OF_VALUES**0.5 * direction


def _weights(output: Tensor) -> Tensor:
    """One over the output's norm, and 0 at masked values, which are infinite or dwarf all others."""
    sizes = output.abs().nan_to_num(torch.inf, torch.inf)
    counted = sizes < _MASKED
    return counted / sizes.where(counted, 0).norm().clamp(min=1e-12)


def _divergence(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    total = ours.new_zeros(())
    for pair in _in_pieces(ours, theirs):
        own, wanted = ((each.clamp(min=-1e30) / temperature).log_softmax(-1) for each in pair)
        total = total + (wanted.exp() * (wanted - own)).sum()
    return total * temperature**2 / ours.shape[:-1].numel()


def _in_pieces(ours: Tensor, theirs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """As [row, last axis]. A language model's scores are far larger than a CPU's cache, and pieces of them are not."""
    rows = [torch.atleast_2d(each).flatten(0, -2) for each in (ours, theirs)]
    size = _PIECE // max(1, rows[0].shape[1]) if ours.is_cpu else len(rows[0])
    return zip(*(each.split(max(1, size)) for each in rows), strict=True)


@dataclass(frozen=True)
class Distance:
    harm: float
    relative_error: float  # the root mean square of the outputs' error, over that of the float outputs
    agreement: float | None  # for scores: the share of answers that equal the float model's
    points_lost: float  # for scores, as the float model's own probabilities expect; else the relative error, in %
    samples: int

    @property
    def is_far(self) -> bool:
        return self.relative_error > _FAR if self.agreement is None else self.agreement < 1 - _FAR


def float_outputs(float_graph: Graph, batches: Sequence[Batch]) -> list[list[Tensor]]:
    with evaluating(float_graph):
        return [float_graph(*batch) for batch in batches]


def distance_of(graph: Graph, batches: Sequence[Batch], wanted: Sequence[Sequence[Tensor]], chips: int = 4) -> Distance:
    """On noisy chips, always the same ones, which share the batches. Fewer batches than chips run more than once."""
    harm = errors = power = agreeing = lost = answers = 0.0
    runs, before = max(chips if graph.calls(ArrayLayer) else 1, len(batches)), graph.mode
    try:
        with evaluating(graph):
            for index in range(runs):
                graph.set_mode(chip=Chip((_FIRST_CHIP + index * chips // runs,)))
                outputs, floats = graph(*batches[index % len(batches)]), wanted[index % len(batches)]
                harm += harm_between(outputs, floats).item() / runs
                pairs = [pair for pair in zip(outputs, floats, strict=True) if pair[1].is_floating_point()]
                for ours, theirs in (piece for pair in pairs for piece in _in_pieces(*pair)):
                    counted = theirs.abs() < _MASKED
                    errors += (ours - theirs).where(counted, 0).square_().sum().item()
                    power += theirs.where(counted, 0).square_().sum().item()
                if pairs and are_scores(pairs[0][1]):
                    ours, theirs = pairs[0]
                    are_shares = are_probabilities(theirs)
                    for own, wanted_scores in _in_pieces(ours, theirs):
                        shares = wanted_scores if are_shares else wanted_scores.softmax(-1)
                        answer = own.argmax(-1, keepdim=True)
                        agreeing += (answer[:, 0] == wanted_scores.argmax(-1)).sum().item()
                        lost += (shares.amax(-1, keepdim=True) - shares.gather(-1, answer)).sum().item()
                        answers += len(answer)
    finally:
        graph.set_mode(before)
    error = (errors / max(power, 1e-30)) ** 0.5
    samples = sum(len(batch[0]) if batch[0].ndim else 1 for batch in batches)
    if answers:
        return Distance(harm, error, agreeing / answers, 100 * lost / answers, samples)
    return Distance(harm, error, None, 100 * error, samples)
