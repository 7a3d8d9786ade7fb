"""Every layer of torch.nn, with options drawn at random, and inputs that suit it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

CHANNELS = 4
# Containers and base classes, which compute nothing of their own.
NO_LAYERS = {"Container", "Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"}
NO_LAYERS |= {"DataParallel", "RNNBase", "RNNCellBase", "NLLLoss2d"}


class Options(random.Random):
    def __call__(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self(False, True)

    def sizes(self, rank, *choices):
        """One size for all axes, or one for each."""
        return self(*choices) if self.flag() else tuple(self(*choices) for _ in range(rank))


@dataclass
class Case:
    layer: nn.Module
    inputs: Callable[[int, int], tuple]  # from the batch size and the growth of each free length
    call: Callable = lambda layer, *inputs: layer(*inputs)
    random_in_eval: bool = False


def maps(rank, free=True):
    lengths = {0: (), 1: (12,), 2: (9, 10), 3: (7, 6, 8)}[rank]
    return lambda batch, growth: (torch.randn(batch, CHANNELS, *(each + growth * free for each in lengths)),)


def pairs(rank):
    return lambda batch, growth: maps(rank)(batch, growth) + maps(rank)(batch, growth)


def elementwise(kind, draw):
    inplace = {"inplace": draw.flag()}
    options = {
        "CELU": inplace | {"alpha": draw(1, 0.5, -2.0)},
        "ELU": inplace | {"alpha": draw(1, 0.5, -2.0)},
        "GELU": {"approximate": draw("none", "tanh")},
        "GLU": {"dim": 1},
        "Hardshrink": {"lambd": draw(0.5, 0.1, 0)},
        "Softshrink": {"lambd": draw(0.5, 0.1, 0)},
        "Hardtanh": inplace | {"min_val": draw(-1, -0.3), "max_val": draw(2, 0.4)},
        "LeakyReLU": inplace | {"negative_slope": draw(0.01, 2, 0.0 if inplace["inplace"] else -1.0)},
        "PReLU": {"num_parameters": draw(1, CHANNELS), "init": draw(0.25, -0.5)},
        "RReLU": inplace | {"lower": draw(0.1, 0.0), "upper": draw(0.3, 1.0)},
        "Softplus": {"beta": draw(1, 2.5), "threshold": draw(20, 0.5)},
        "Threshold": inplace | {"threshold": draw(0, 0.2), "value": draw(0, -1.5)},
        "ChannelShuffle": {"groups": draw(1, 2, 4)},
        "Flatten": {"start_dim": draw(0, 1, 2), "end_dim": draw(-1, 2)},
        "Unflatten": {"dim": 1, "unflattened_size": draw((2, 2), (-1, 1))},
        **{
            name: {
                "size": 3 if "Cross" in name else draw(1, 2, 3),
                "alpha": draw(1e-4, 2.0),
                "beta": draw(0.75, 1),
                "k": draw(1, 2.0),
            }
            for name in ("LocalResponseNorm", "CrossMapLRN2d")
        },
        **{name: {"dim": draw(1, -1, None)} for name in ("Softmax", "Softmin", "LogSoftmax")},
        **dict.fromkeys(("Hardsigmoid", "Hardswish", "Mish", "ReLU", "ReLU6", "SELU", "SiLU"), inplace),
    }
    rank = 2 if kind.__name__.endswith("2d") else draw(1, 2, 3)
    return Case(kind(**options.get(kind.__name__, {})), maps(rank))


def dropout(kind, draw):
    return Case(kind(draw(0.0, 0.2, 0.5), draw.flag()), maps(rank_of(kind) or draw(1, 2)))


def rank_of(kind):
    return int(kind.__name__[-2]) if kind.__name__[-2].isdigit() else 0


def convolution(kind, draw):
    rank, lazy = rank_of(kind), "Lazy" in kind.__name__
    options = {"dilation": draw.sizes(rank, 1, 2), "groups": draw(1, 2, 4), "bias": draw.flag()}
    options |= {"kernel_size": draw.sizes(rank, 1, 2, 3), "padding": draw.sizes(rank, 0, 1, 2)}
    if "Transpose" in kind.__name__:
        options |= {"stride": draw.sizes(rank, 2, 3), "output_padding": draw.sizes(rank, 0, 1)}
    else:
        options |= draw({"stride": draw.sizes(rank, 1, 2)}, {"padding": draw("same", "valid")})
        options["padding_mode"] = draw("zeros", "reflect", "replicate", "circular")
    return Case(kind(*([] if lazy else [CHANNELS]), 8, **options), maps(rank))


def linear(kind, draw):
    sizes = {nn.Linear: (CHANNELS, 5), nn.LazyLinear: (5,), nn.Bilinear: (CHANNELS, CHANNELS, 5)}[kind]
    inputs = (pairs if kind is nn.Bilinear else maps)(draw(0, 1, 2))
    return Case(kind(*sizes, bias=draw.flag()), inputs, lambda layer, *xs: layer(*(x.movedim(1, -1) for x in xs)))


def distance(kind, draw):
    if kind is nn.CosineSimilarity:
        return Case(kind(draw(1, -1), draw(1e-8, 2.0)), pairs(draw(0, 2)))
    return Case(kind(draw(2, 1, 3.0, 0.5, 0, torch.inf, -torch.inf), draw(1e-6, 0.1), draw.flag()), pairs(draw(0, 1)))


def channel_norm(kind, draw):
    options = {"eps": draw(1e-5, 0.1), "affine": draw.flag(), "track_running_stats": draw.flag()}
    options["momentum"] = draw(0.1, 0.5, 0.3 if "Instance" in kind.__name__ else None)
    return Case(kind(*([] if "Lazy" in kind.__name__ else [CHANNELS]), **options), maps(rank_of(kind) or 2))


def other_norm(kind, draw):
    if kind is nn.GroupNorm:
        return Case(kind(draw(1, 2, 4), CHANNELS, draw(1e-5, 0.1), draw.flag()), maps(draw(1, 2, 3)))
    options = {"eps": draw(1e-5, 0.1), "bias": draw.flag()} if kind is nn.LayerNorm else {"eps": draw(None, 0.1)}
    return Case(kind(draw(10, (9, 10)), elementwise_affine=draw.flag(), **options), maps(2, free=False))


def window(rank, draw):
    return {"kernel_size": draw.sizes(rank, 2, 3), "stride": draw(None, draw.sizes(rank, 1, 2, 3))}


def pool(kind, draw):
    rank, name = rank_of(kind), kind.__name__
    options = window(rank, draw) | {"ceil_mode": draw.flag()}
    if name.startswith("LP"):
        options["kernel_size"] = draw(2, 3) if rank == 1 else options["kernel_size"]
        return Case(kind(draw(2, 4.0, 1, torch.inf), **options), maps(rank), lambda layer, x: layer(x.abs() + 0.1))
    options["padding"] = draw.sizes(rank, 0, 1)
    if name.startswith("Max"):
        options |= {"dilation": draw.sizes(rank, 1, 2), "return_indices": draw.flag()}
    else:
        options["count_include_pad"] = draw.flag()
        if rank > 1:
            options["divisor_override"] = draw(None, 3)
    return Case(kind(**options), maps(rank))


def adaptive_pool(kind, draw):
    rank = rank_of(kind)
    size = draw.sizes(rank, 1, 3, 5)
    if rank > 1 and draw.random() < 0.3:
        size = (None, *[3] * (rank - 1))
    return Case(kind(size, *([draw.flag()] if "Max" in kind.__name__ else [])), maps(rank))


def fractional_pool(kind, draw):
    rank = rank_of(kind)
    size = draw({"output_size": draw.sizes(rank, 1, 3)}, {"output_ratio": draw.sizes(rank, 0.5, 0.4)})
    return Case(kind(draw.sizes(rank, 2, 3), return_indices=draw.flag(), **size), maps(rank), random_in_eval=True)


def unpool(kind, draw):
    """Without the size to restore, a pooling's indices fit only where it left nothing over."""
    rank, sized = rank_of(kind), draw.flag()
    options = window(rank, draw) | ({"padding": draw.sizes(rank, 0, 1)} if sized else {"stride": 1})

    def call(layer, x):
        pooled = getattr(F, f"max_pool{rank}d")(x, return_indices=True, **options)
        return layer(*pooled, output_size=x.shape if sized else None)

    return Case(kind(**options), maps(rank), call)


def pad(kind, draw):
    rank, name = rank_of(kind), kind.__name__
    sides = draw.sizes(2 * rank, 0, 1, 2, 3) if draw.flag() else tuple(draw(-1, 1, 2) for _ in range(2 * rank))
    return Case(kind(sides, *([draw(0, -1.5)] if name.startswith("Constant") else [])), maps(rank))


def patches(kind, draw):
    options = {name: draw.sizes(2, *sizes) for name, sizes in (("dilation", (1, 2)), ("padding", (0, 1)))}
    options |= {"kernel_size": draw.sizes(2, 1, 2, 3), "stride": draw.sizes(2, 1, 2)}
    if kind is nn.Unfold:
        return Case(kind(**options), maps(2))
    return Case(kind((9, 10), **options), maps(2, free=False), lambda layer, x: layer(F.unfold(x, **options)))


def shuffle(kind, draw):
    return Case(kind(draw(1, 2)), lambda batch, growth: (torch.randn(batch, CHANNELS, 6 + 2 * growth, 8),))


def upsample(kind, draw):
    rank = rank_of(kind) or draw(1, 2, 3)
    options = draw({"size": draw.sizes(rank, 1, 5, 14)}, {"scale_factor": draw.sizes(rank, 2, 1.7, 0.6)})
    if kind is nn.Upsample:
        smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[rank]
        options["mode"] = draw("nearest", "nearest-exact", "area", *smooth, *smooth)
        if options["mode"] in smooth:
            options["align_corners"] = draw.flag()
        if "scale_factor" in options:
            options["recompute_scale_factor"] = draw(None, True)
    return Case(kind(**options), maps(rank))


def embedding(kind, draw):
    options = {"padding_idx": draw(None, 0, -2), "max_norm": draw(None, 1.0), "norm_type": draw(2.0, 1)}

    def tokens(batch, growth):
        return (torch.randint(9, (batch, 6 + growth)),)

    if kind is nn.Embedding:
        return Case(kind(9, 5, **options, **draw({}, {"sparse": True}, {"scale_grad_by_freq": True})), tokens)
    mode, closed = draw("sum", "mean", "max"), draw.flag()
    layer = kind(9, 5, mode=mode, include_last_offset=closed, sparse=mode != "max" and draw.flag(), **options)
    weighted, ragged = mode == "sum" and draw.flag(), draw.flag()

    def inputs(batch, growth):
        (ids,) = tokens(batch, growth)
        starts = torch.randint(ids.numel(), (batch,)).sort().values * (torch.arange(batch) > 0)
        return ids, starts, torch.randn(ids.shape)

    def call(layer, ids, starts, weights):
        if not ragged:
            return layer(ids, per_sample_weights=weights if weighted else None)
        offsets = torch.cat([starts, starts.new_full((1,), ids.numel())]) if closed else starts
        return layer(ids.flatten(), offsets, weights.flatten() if weighted else None)

    return Case(layer, inputs, call)


def steps(x, batch_first):
    return x.permute(0, 2, 1) if batch_first else x.permute(2, 0, 1)


def recurrent(kind, draw):
    options = {"bias": draw.flag()}
    if "RNN" in kind.__name__:
        options["nonlinearity"] = draw("tanh", "relu")
    started = draw.flag()
    if "Cell" in kind.__name__:

        def step(layer, x, state):
            return layer(x, ((state, -state) if kind is nn.LSTMCell else state) if started else None)

        return Case(kind(CHANNELS, CHANNELS, **options), pairs(0), step)
    options |= draw({}, {"num_layers": 2, "dropout": draw(0, 0.2)})
    options |= {"batch_first": draw.flag(), "bidirectional": draw.flag()}
    if kind is nn.LSTM:
        options["proj_size"] = draw(0, 3)

    def call(layer, x):
        count = layer.num_layers * (1 + layer.bidirectional)
        hidden, memory = (x.new_full((count, x.shape[0], size), 0.3) for size in (layer.proj_size or 6, 6))
        start = (hidden, memory) if kind is nn.LSTM else hidden
        return layer(steps(x, layer.batch_first), start if started else None)

    return Case(kind(CHANNELS, 6, **options), maps(1), call)


def masked_sequences(draw):
    """Two sequences, a causal mask for the first, and the padding of the first."""
    as_float = draw.flag()

    def inputs(batch, growth):
        length = 6 + growth
        masks = torch.ones(length, length).triu(1).bool(), torch.arange(length) >= torch.randint(2, 9, (batch, 1))
        if as_float:
            masks = [torch.zeros(each.shape).masked_fill(each, -torch.inf) for each in masks]
        return torch.randn(batch, CHANNELS, length), torch.randn(batch, CHANNELS, 5 + growth), *masks

    return inputs


def attention(kind, draw):
    first, apart, masked, padded = (draw.flag() for _ in range(4))
    options = {name: draw.flag() for name in ("bias", "add_bias_kv", "add_zero_attn")}
    options |= {"kdim": 3, "vdim": 2} if apart else {}
    asked = {"need_weights": draw.flag(), "average_attn_weights": draw.flag()}

    def call(layer, x, _, mask, padding):
        x = steps(x, first)
        key, value = (x[..., :3], x[..., 2:]) if apart else (x, x)
        return layer(x, key, value, padding if padded else None, attn_mask=mask if masked else None, **asked)

    layer = kind(CHANNELS, draw(1, 2), draw(0, 0.1), batch_first=first, **options)
    return Case(layer, masked_sequences(draw), call)


def transformer(kind, draw):
    name, masked, padded = kind.__name__, draw(True, True, False), draw.flag()
    options = {each: draw.flag() for each in ("batch_first", "norm_first", "bias")}
    options |= {"dim_feedforward": 8, "dropout": draw(0, 0.1), "activation": draw("relu", "gelu", F.silu)}
    causal = {"is_causal" if "Encoder" in name else "tgt_is_causal": True} if masked and draw.flag() else {}
    options["layer_norm_eps"] = 0.1  # four values may lie close together
    if kind is nn.Transformer:
        layer = kind(CHANNELS, 2, 1, 1, **options)
    elif name.endswith("Layer"):
        layer = kind(CHANNELS, 2, **options)
    else:
        layer = kind(getattr(nn, name + "Layer")(CHANNELS, 2, **options), 1, draw(None, nn.LayerNorm(CHANNELS)))

    def call(layer, x, memory, mask, padding):
        x, memory = (steps(each, options["batch_first"]) for each in (x, memory))
        mask, padding = mask if masked else None, padding if padded else None
        if "Encoder" in name:
            return layer(x, mask, padding, **causal)
        sequences = (memory, x) if kind is nn.Transformer else (x, memory)
        return layer(*sequences, tgt_mask=mask, tgt_key_padding_mask=padding, **causal)

    return Case(layer, masked_sequences(draw), call)


def in_ranks(*stems, ranks=(1, 2, 3)):
    return " ".join(f"{stem}{rank}d" for stem in stems for rank in ranks)


_MAKERS = {
    elementwise: "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid LogSoftmax"
    " Mish PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh"
    " Tanhshrink Threshold ChannelShuffle Flatten Unflatten LocalResponseNorm CrossMapLRN2d",
    dropout: "Dropout AlphaDropout FeatureAlphaDropout " + in_ranks("Dropout"),
    convolution: in_ranks("Conv", "ConvTranspose", "LazyConv", "LazyConvTranspose"),
    linear: "Linear LazyLinear Bilinear",
    distance: "CosineSimilarity PairwiseDistance",
    channel_norm: "SyncBatchNorm " + in_ranks("BatchNorm", "InstanceNorm", "LazyBatchNorm", "LazyInstanceNorm"),
    other_norm: "GroupNorm LayerNorm RMSNorm",
    pool: in_ranks("MaxPool", "AvgPool", "LPPool"),
    adaptive_pool: in_ranks("AdaptiveAvgPool", "AdaptiveMaxPool"),
    fractional_pool: in_ranks("FractionalMaxPool", ranks=(2, 3)),
    unpool: in_ranks("MaxUnpool"),
    pad: in_ranks("CircularPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "ZeroPad"),
    patches: "Fold Unfold",
    shuffle: "PixelShuffle PixelUnshuffle",
    upsample: "Upsample UpsamplingBilinear2d UpsamplingNearest2d",
    embedding: "Embedding EmbeddingBag",
    recurrent: "RNN GRU LSTM RNNCell GRUCell LSTMCell",
    attention: "MultiheadAttention",
    transformer: "Transformer TransformerEncoder TransformerDecoder TransformerEncoderLayer TransformerDecoderLayer",
}
LAYERS = {name: make for make, names in _MAKERS.items() for name in names.split()}


def antialiased(draw):
    size = draw({"size": draw.sizes(2, 2, 5, 14)}, {"scale_factor": draw.sizes(2, 2, 1.7, 0.4)})
    return partial(F.interpolate, mode=draw("bilinear", "bicubic"), align_corners=draw.flag(), antialias=True, **size)


# Functions of one input with two spatial axes, which models use beside the layers.
FUNCTIONS = {
    "antialiased": antialiased,
    "median_along": lambda draw: partial(torch.median, dim=draw(1, -1), keepdim=draw.flag()),
    "median_of_all": lambda draw: torch.median,
    "cumprod": lambda draw: partial(lambda x, dim: x.where(x < 2, 0.0).cumprod(dim), dim=draw(1, -1)),
    "cdist": lambda draw: partial(
        lambda x, p: torch.cdist(x[:, :2], x[:, 2:, :5], p), p=draw(2.0, 1.0, 3.0, torch.inf)
    ),
    "pool_over_a_text": lambda draw: lambda x: F.max_pool1d(x[:, 0], x.size(3)),
    "differences": lambda draw: partial(torch.diff, dim=draw(1, -1)),
}


def drawn(name, seed):
    """One case of a class of layer, or of a function. Parameters and statistics are not those that it starts with."""
    if name in FUNCTIONS:
        function = FUNCTIONS[name](Options(f"{name} {seed}"))
        return Case(nn.Identity(), maps(2), lambda _, x: function(x))
    case = LAYERS[name](getattr(nn, name), Options(f"{name} {seed}"))
    with torch.no_grad():
        case.call(case.layer, *case.inputs(4, 0))
        for parameter in case.layer.parameters():
            parameter += torch.randn_like(parameter) / 8
    return case
