"""Calls of the operator in each of its forms, and their float64 twin, written from numerics.md."""

from dataclasses import dataclass, field
from itertools import count

import torch
import torch.nn.functional as F

from moefuse import Activation, Routing
from moefuse._torch import ExpertsOptions, describe
from small_layer import randn

T, E, K, H, WIDTH = 24, 8, 2, 256, 160
ROUTING = Routing(E, K, normalize=True)
FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Bank:
    """How a set of experts is stored. `block` is the rows and columns that share a scale."""

    options: ExpertsOptions = field(default_factory=ExpertsOptions)
    apart: bool = False
    biases: bool = False
    block: tuple | None = None
    scale_dtype: torch.dtype = torch.float32
    packed_in: torch.dtype = torch.uint8
    zero_points: bool = False


def bank(activation=None, **fields):
    own = {name: fields.pop(name) for name in Bank.__annotations__ if name in fields}
    return Bank(ExpertsOptions(activation or Activation(), **fields), **own)


@dataclass
class Case:
    routing: Routing | None = ROUTING
    experts: Bank = field(default_factory=bank)
    shared: Bank | None = None
    # Tensors beside the experts', and beside the router's weight unless there are logits or ids.
    extras: str = ""

    @property
    def spec(self):
        return describe(self.routing, self.experts.options, self.shared and self.shared.options)


CASES = {
    "plain": Case(),
    "softmax without a norm": Case(Routing(E, K, scale=2.0), extras="logit_bias expert_scale"),
    "sigmoid in groups": Case(
        Routing(E, K, "sigmoid", True, norm_eps=0.25, scale=2.5, num_groups=4, top_groups=2),
        extras="selection_bias",
    ),
    "softplus with a floor": Case(Routing(E, K, "sqrt_softplus", True, norm_min=2.4)),
    "rows of a bias": Case(extras="bias_rows"),
    "a table": Case(extras="expert_table token_ids"),
    "replay": Case(extras="replay expert_scale"),
    "replay with a scale": Case(
        Routing(E, K, normalize=True, scale=2.5), extras="replay logit_bias"
    ),
    "a router input": Case(extras="router_input"),
    "logits": Case(extras="logits expert_scale"),
    "skipped rows": Case(shared=bank(biases=True), extras="skip shared_gate"),
    "skipped logits": Case(extras="skip logits"),
    "a map": Case(extras="expert_map"),
    "given ids": Case(None, bank(biases=True), extras="ids weights"),
    "given ids, mapped and skipped": Case(None, extras="ids weights expert_map skip"),
    "given ids and a shared expert": Case(
        None, shared=bank(), extras="ids weights shared_gate skip"
    ),
    "a shared expert apart": Case(shared=bank(Activation("geglu"), apart=True)),
    "apart, with biases": Case(experts=bank(apart=True, biases=True)),
    "gpt-oss": Case(
        experts=bank(
            Activation("swigluoai", clamp=1.0), biases=True, interleaved=True, transposed=True
        )
    ),
    "a late clamp": Case(experts=bank(Activation(clamp=0.5, clamp_after=True))),
    "geglu_tanh": Case(experts=bank(Activation("geglu_tanh"), output_scale=1.5), shared=bank()),
    "relu2": Case(experts=bank(Activation("relu2"), biases=True)),
    "situ": Case(experts=bank(Activation("situ", gate_cap=1.0, up_cap=2.0))),
    "weight on input": Case(experts=bank(weight_on_input=True, biases=True)),
    "identity experts": Case(Routing(E + 3, K), bank(identity_experts=3, output_scale=0.5)),
    "fp8 128 x 128": Case(
        experts=bank(block=(128, 128)), shared=bank(block=(128, 128), apart=True)
    ),
    "fp8 64 x 64": Case(experts=bank(block=(64, 64), scale_dtype=torch.bfloat16)),
    "fp8 by rows": Case(experts=bank(block=(1, 999), biases=True, interleaved=True)),
    "fp8 by matrices": Case(experts=bank(block=(999, 999))),
    "mxfp8": Case(experts=bank(Activation("relu2"), block=(1, 32), scale_dtype=torch.uint8)),
    "mxfp4": Case(
        experts=bank(format="mxfp4", block=(1, 32), scale_dtype=torch.uint8, biases=True)
    ),
    "int4": Case(
        experts=bank(format="int4", block=(1, 32), scale_dtype=torch.half, packed_in=torch.int32)
    ),
    "int4 with zero points": Case(
        experts=bank(format="int4", block=(1, 128), zero_points=True),
        shared=bank(format="int4", block=(1, 32), zero_points=True, apart=True),
    ),
    "nvfp4": Case(
        experts=bank(format="nvfp4", block=(1, 16), scale_dtype=FP8, biases=True),
        shared=bank(format="nvfp4", block=(1, 16), scale_dtype=FP8, apart=True),
    ),
    "nvfp4, interleaved": Case(
        experts=bank(format="nvfp4", block=(1, 16), scale_dtype=FP8, interleaved=True)
    ),
    "int8 by rows": Case(experts=bank(format="int8", block=(1, 999), packed_in=torch.int8)),
    "int8 in words": Case(experts=bank(format="int8", block=(1, 128), packed_in=torch.int32)),
}


def make(case, dtype=torch.float32, tokens=T):
    """x, the other tensors, and the float64 values of those that are quantised."""
    seeds = count()

    def normal(*shape, scale=1.0):
        return (randn(*shape, seed=next(seeds)) * scale).to(dtype)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(next(seeds)))

    tensors, decoded = {}, {}
    for prefix, experts, held in (("", case.experts, E), ("shared.", case.shared, 1)):
        if experts is None:
            continue
        has_both = not experts.apart and experts.options.activation.name != "relu2"
        shapes = {"gate_up": (1 + has_both, WIDTH, H), "down": (1, H, WIDTH)}
        shapes |= {"up": shapes["gate_up"]} if experts.apart else {}
        for name, (parts, rows, columns) in shapes.items():
            name = prefix + name
            if experts.block:
                stored, decoded[name] = _quantised(experts, (held, parts, rows, columns), integers)
                tensors |= {name + part: tensor for part, tensor in stored.items()}
            else:
                matrices = normal(held, parts * rows, columns, scale=columns**-0.5)
                tensors[name] = matrices.mT.contiguous() if experts.options.transposed else matrices
            if experts.biases:
                tensors[f"{name}_bias"] = normal(held, parts * rows, scale=0.3)
    if case.shared and case.shared.apart:
        # As `torch.nn.Linear` holds them.
        tensors |= {name: t[0] for name, t in tensors.items() if name.startswith("shared.")}

    ids = case.routing.num_experts if case.routing else E
    extras = case.extras.split()
    makers = {
        "router_weight": lambda: normal(ids, 64 if "router_input" in extras else H, scale=0.08),
        "router_input": lambda: normal(tokens, 64),
        "logits": lambda: normal(tokens, ids),
        "logit_bias": lambda: normal(ids),
        "selection_bias": lambda: normal(ids, scale=0.1),
        "expert_scale": lambda: normal(ids),
        "shared_gate": lambda: normal(1, H, scale=0.06),
        "expert_table": lambda: integers(0, ids, 5, K),
        "expert_map": lambda: torch.tensor([3, -1, 0, 7, -1, 1, 2, 4], dtype=torch.int32),
        "skip": lambda: torch.arange(tokens) % 5 == 1,
        "weights": lambda: normal(tokens, K),
        # Some of these are out of range, and some ids repeat.
        "token_ids": lambda: integers(0, 6, tokens),
        "bias_rows": lambda: integers(0, 4, tokens),
        "replay": lambda: integers(-1, ids + 1, tokens, K),
        "ids": lambda: integers(-1, ids + 1, tokens, K),
    }
    own_router = [] if {"logits", "ids"} & {*extras} else ["router_weight"]
    tensors |= {name: makers[name]() for name in (*own_router, *extras)}
    if "bias_rows" in extras:
        tensors["selection_bias"] = normal(3, ids, scale=0.1).float()
    return normal(tokens, H), tensors, decoded


def _quantised(experts, shape, integers):
    held, parts, rows, columns = shape
    row_blocks = torch.arange(rows) // experts.block[0]
    column_blocks = torch.arange(columns) // experts.block[1]
    blocks = held, parts, int(row_blocks[-1]) + 1, int(column_blocks[-1]) + 1
    if experts.scale_dtype == torch.uint8:
        scales = integers(120, 123, *blocks).byte()
        factors = 2.0 ** (scales.double() - 127)
    else:
        scales = (integers(8, 32, *blocks) / 1000).to(experts.scale_dtype)
        factors = scales.double()
    stored, format = {"_scale": scales.flatten(1, 2)}, experts.options.format

    def spread(of_blocks):
        return of_blocks[:, :, row_blocks][..., column_blocks]

    if format is None:
        codes = (integers(-50, 51, *shape) / 8).to(FP8)
        values = codes.double()
    elif format == "int8":
        values = integers(-9, 10, *shape)
        codes = (values if experts.packed_in == torch.int8 else values + 128).byte()
        codes = codes.view(experts.packed_in)
    else:
        nibbles = integers(0, 16, *shape)
        points = integers(5, 12, *blocks) if experts.zero_points else torch.full(blocks, 8)
        values = nibbles - spread(points) if format == "int4" else E2M1[nibbles]
        codes = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte().view(experts.packed_in)
        stored |= {"_zero_point": points.byte().flatten(1, 2)} if experts.zero_points else {}
    values = (values * spread(factors)).flatten(1, 2)
    if format == "nvfp4":
        stored["_global_scale"] = (integers(2, 9, held, parts) / 4).squeeze(1)
        row = torch.arange(parts * rows)
        part = row % parts if experts.options.interleaved else row // rows
        values = values * stored["_global_scale"].view(held, parts, 1)[:, part]
    return {"": codes.flatten(1, 2), **stored}, values


def is_trainable(name, tensors):
    is_quantised = f"{name}_scale" in tensors or (name.endswith("_scale") and "expert" not in name)
    return tensors[name].is_floating_point() and not is_quantised and name != "selection_bias"


def in_float64(case, x, tensors, ids):
    """The output and the routing weights, a slot at a time, for the `ids` that were chosen."""
    options = case.experts.options
    skip = tensors.get("skip", torch.zeros(len(x), dtype=torch.bool))
    y, all_weights = [], []
    for token, row in enumerate(x):
        chosen = [-1] * K if skip[token] else ids[token].tolist()
        given = tensors.get("weights")
        weights = (
            _weights(case.routing, x, tensors, token, chosen) if given is None else given[token]
        )
        total = torch.zeros_like(row)
        for expert, weight in zip(chosen, weights, strict=True):
            if "expert_map" in tensors and 0 <= expert < E:
                expert = int(tensors["expert_map"][expert])
            if 0 <= expert < E:
                total = total + _slot(options, tensors, "", expert, row, weight)
            elif E <= expert < E + options.identity_experts:
                total = total + weight * row
        total = total * options.output_scale
        if case.shared and not skip[token]:
            gate = (tensors["shared_gate"][0] @ row).sigmoid() if "shared_gate" in tensors else 1
            total = total + _slot(case.shared.options, tensors, "shared.", 0, row, gate)
        y.append(total)
        all_weights.append(weights)
    return torch.stack(y), torch.stack(all_weights)


def _weights(routing, x, tensors, token, chosen):
    if max(chosen) < 0:
        return x.new_zeros(K)
    if "logits" in tensors:
        logits = tensors["logits"][token]
    else:
        logits = tensors["router_weight"] @ tensors.get("router_input", x)[token]
    logits = logits + tensors.get("logit_bias", 0)
    scores = {
        "softmax": logits.softmax(0),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": logits.exp().log1p().sqrt(),
    }[routing.score]
    weights = scores[chosen] * (torch.tensor(chosen) >= 0)
    if routing.normalize:
        weights = weights / (max(weights.sum(), routing.norm_min) + routing.norm_eps)
    factors = tensors["expert_scale"][chosen] if "expert_scale" in tensors else 1
    return weights * routing.scale * factors


def _slot(options, tensors, prefix, expert, row, weight):
    def project(name, vector):
        matrix, bias = tensors[prefix + name], tensors.get(f"{prefix}{name}_bias")
        matrix = matrix[expert] if matrix.dim() == 3 else matrix
        product = vector @ matrix if options.transposed else matrix @ vector
        return product if bias is None else product + bias.view(-1, len(product))[expert]

    row, weight = (row * weight, 1) if options.weight_on_input else (row, weight)
    gate = up = project("gate_up", row)
    if prefix + "up" in tensors:
        up = project("up", row)
    elif options.interleaved:
        gate, up = gate[::2], gate[1::2]
    elif len(gate) > WIDTH:
        gate, up = gate[:WIDTH], gate[WIDTH:]
    return weight * project("down", _activation(options.activation, gate, up))


def _activation(a, gate, up):
    if a.name == "relu2":
        return up.clamp_min(0) ** 2
    if a.name.startswith("geglu"):
        return F.gelu(gate, approximate="tanh" if a.name == "geglu_tanh" else "none") * up
    if a.name == "situ":
        capped = a.gate_cap * (gate / a.gate_cap).tanh() * a.up_cap * (up / a.up_cap).tanh()
        return capped * gate.sigmoid()
    limit = a.clamp or torch.inf
    early, late = (torch.inf, limit) if a.clamp_after else (limit, torch.inf)
    gate = gate.clamp(max=early)
    return (gate * (a.alpha * gate).sigmoid()).clamp(max=late) * (
        up.clamp(-limit, limit) + a.up_bias
    )


def error(actual, expected):
    """Relative, in the L2 norm over the whole tensor. NaN, which `max` would drop, is infinite."""
    actual, expected = (tensor.detach().cpu().double() for tensor in (actual, expected))
    return float(((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf))
