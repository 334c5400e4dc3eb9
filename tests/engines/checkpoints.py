"""Random experts as checkpoints store them, and what they compute in float64."""

from dataclasses import dataclass
from functools import partial

import torch

# The bound of docs/numerics.md for each token, with 16-bit activations or more.
BOUND = 1e-2
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def _compressed(format, weights, activations=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    group["input_activations"] = activations
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


_FP8 = {"num_bits": 8, "type": "float"}
_GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_INT8 = {"num_bits": 8, "type": "int"}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
# The `quantization_config` of each kind of checkpoint.
CONFIGS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8_tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "fp8_channel": _compressed(
        "float-quantized",
        {**_FP8, "strategy": "channel"},
        {**_FP8, "strategy": "token", "dynamic": True, "symmetric": True},
    ),
    "mxfp4": _compressed("mxfp4-pack-quantized", {**_GROUPS, "type": "float"}),
    "int4": _compressed("pack-quantized", {**_GROUPS, "type": "int"}),
    "gpt_oss": {"quant_method": "mxfp4"},
    "zero_points": _compressed("pack-quantized", {**_GROUPS, "type": "int", "symmetric": False}),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True},
    "gptq_zero_points": _GPTQ,
    "gptq_v2": {**_GPTQ, "checkpoint_format": "gptq_v2"},
    "w8a16": _compressed("pack-quantized", {**_GROUPS, **_INT8}),
    "w8a8": _compressed(
        "int-quantized",
        {**_INT8, "strategy": "channel"},
        {**_INT8, "strategy": "token", "dynamic": True, "symmetric": True},
    ),
    "nvfp4": _compressed("nvfp4-pack-quantized", _NVFP4, {**_NVFP4, "dynamic": "local"}),
    "modelopt_nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16},
}


def swiglu(gate, up):
    return gate * gate.sigmoid() * up


def swigluoai(gate, up):
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


@dataclass
class Checkpoint:
    """`tensors` are named as they are below a model's `mlp.experts.`, and the rest is float64."""

    tensors: dict
    gate: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    gate_bias: torch.Tensor | None = None
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None

    def expected(self, x, ids, weights, activation=swiglu, weight_on_input=False):
        """An id of -1 adds nothing."""
        ids, weights = ids.cpu().long(), weights.cpu().double()[..., None]

        def project(matrices, bias, rows):
            result = torch.einsum("tkoi,tki->tko", matrices[ids], rows)
            return result if bias is None else result + bias[ids]

        rows = x.cpu().double()[:, None].expand(-1, ids.shape[1], -1)
        rows = rows * weights if weight_on_input else rows
        gate, up = project(self.gate, self.gate_bias, rows), project(self.up, self.up_bias, rows)
        slots = project(self.down, self.down_bias, activation(gate, up))
        slots = slots if weight_on_input else slots * weights
        return (slots * (ids >= 0)[..., None]).sum(1)


def worst_error(actual, expected):
    """The largest relative L2 error of any token."""
    return ((actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def make(kind, experts, hidden, width, seed=0):
    """`kind` is a key of CONFIGS."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "gpt_oss":
        return _gpt_oss(generator, experts, hidden, width)
    tensors, stacks = {}, []
    for projection in PROJECTIONS:
        shape = (hidden, width) if projection == "down_proj" else (width, hidden)
        values = []
        for expert in range(experts):
            stored, value = _MATRICES[kind](generator, *shape)
            tensors |= {f"{expert}.{projection}.{name}": part for name, part in stored.items()}
            values.append(value)
        stacks.append(torch.stack(values))
    return Checkpoint(tensors, *stacks)


def _scales(generator, rows, columns, block, size):
    """Scales that differ enough for a misplaced one to show."""
    shape = -(-rows // block[0]), -(-columns // block[1])
    return size * columns**-0.5 * 2 ** (2 * torch.rand(shape, generator=generator) - 1)


def _scaled(codes, scales, block):
    spread = scales.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes.double() * spread[: codes.shape[0], : codes.shape[1]]


def _bf16(generator, rows, columns):
    weight = (torch.randn(rows, columns, generator=generator) * columns**-0.5).bfloat16()
    return {"weight": weight}, weight.double()


def _fp8(generator, rows, columns, block, name):
    codes = (64 * torch.randn(rows, columns, generator=generator)).to(torch.float8_e4m3fn)
    scales = _scales(generator, rows, columns, block, 1 / 64)
    return {"weight": codes, name: scales}, _scaled(codes, scales, block)


def _fp8_tensor(generator, rows, columns):
    stored, value = _fp8(generator, rows, columns, (rows, columns), "weight_scale")
    return {**stored, "weight_scale": stored["weight_scale"].reshape(())}, value


def _mxfp4(generator, rows, columns):
    codes = torch.randint(16, (rows, columns), generator=generator)
    exponents = _scales(generator, rows, columns, (1, 32), 1 / 3).log2().round()
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    stored = {"weight_packed": packed, "weight_scale": (exponents + 127).to(torch.uint8)}
    return stored, _scaled(E2M1[codes], 2**exponents, (1, 32))


def _integers(generator, rows, columns, bits=4, has_zero_points=False):
    # Both engines depend on the package that writes these checkpoints.
    from compressed_tensors.compressors import pack_to_int32

    half = 1 << (bits - 1)
    codes = torch.randint(-half, half, (rows, columns), generator=generator, dtype=torch.int8)
    scales = _scales(generator, rows, columns, (1, 32), 1.6 / half).bfloat16()
    stored = {"weight_packed": pack_to_int32(codes, bits), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor([rows, columns])
    if has_zero_points:
        points = torch.randint(-3, 4, scales.shape, generator=generator, dtype=torch.int8)
        stored["weight_zero_point"] = pack_to_int32(points, bits, packed_dim=0)
        codes = codes - points.repeat_interleave(32, 1)
    return stored, _scaled(codes, scales, (1, 32))


def _w8a8(generator, rows, columns):
    codes = torch.randint(-128, 128, (rows, columns), generator=generator, dtype=torch.int8)
    scales = _scales(generator, rows, columns, (1, columns), 1 / 80).bfloat16()
    return {"weight": codes, "weight_scale": scales}, _scaled(codes, scales, (1, columns))


def in_words(nibbles, order=range(8)):
    """Field j of each int32 has that word's nibble `order[j]`."""
    fields = nibbles.long().unflatten(1, (-1, 8))[..., list(order)]
    return (fields << 4 * torch.arange(8)).sum(2).int()


def _by_column(generator, rows, columns, writer):
    """AWQ's and GPTQ's tensors have a row for each input. Some zero points are 0 and 15."""
    codes = torch.randint(16, (rows, columns), generator=generator)
    scales = _scales(generator, rows, columns, (1, 64), 1 / 7).bfloat16()
    points = torch.randint(16, scales.shape, generator=generator)
    if writer == "awq":
        stored = {"qweight": in_words(codes.T, AWQ_ORDER), "qzeros": in_words(points.T, AWQ_ORDER)}
    else:
        stored = {"qweight": in_words(codes).T.contiguous(), "qzeros": in_words(points.T)}
        stored["qzeros"] -= 0x11111111 if writer == "gptq" else 0
    value = _scaled(codes - points.repeat_interleave(64, 1), scales, (1, 64))
    return {**stored, "scales": scales.T.half().contiguous()}, value


def _nvfp4(generator, rows, columns, writer):
    """Each matrix has a global scale of its own."""
    codes = torch.randint(16, (rows, columns), generator=generator)
    scales = _scales(generator, rows, columns, (1, 16), 128 * columns**0.5).to(torch.float8_e4m3fn)
    factor = _scales(generator, 1, columns, (1, columns), 1 / 384).reshape(())
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    if writer == "modelopt":
        stored = {"weight": packed, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
    else:
        stored = {"weight_packed": packed, "weight_global_scale": 1 / factor[None]}
        stored["input_global_scale"] = torch.tensor([100.0])
    return {**stored, "weight_scale": scales}, factor * _scaled(E2M1[codes], scales, (1, 16))


_MATRICES = {
    "bf16": _bf16,
    "fp8": lambda *shape: _fp8(*shape, (128, 128), "weight_scale_inv"),
    "fp8_tensor": _fp8_tensor,
    "fp8_channel": lambda *shape: _fp8(*shape, (1, shape[2]), "weight_scale"),
    "mxfp4": _mxfp4,
    "int4": _integers,
    "zero_points": partial(_integers, has_zero_points=True),
    "awq": partial(_by_column, writer="awq"),
    "gptq_zero_points": partial(_by_column, writer="gptq"),
    "gptq_v2": partial(_by_column, writer="gptq_v2"),
    "w8a16": partial(_integers, bits=8),
    "w8a8": _w8a8,
    "nvfp4": partial(_nvfp4, writer="compressed-tensors"),
    "modelopt_nvfp4": partial(_nvfp4, writer="modelopt"),
}


def _gpt_oss(generator, experts, hidden, width):
    """All experts lie in one tensor, gate and up rows alternate, and there are biases."""
    tensors, values, biases = {}, [], []
    for name, rows, columns in (("gate_up_proj", 2 * width, hidden), ("down_proj", hidden, width)):
        stored, value = _mxfp4(generator, experts * rows, columns)
        bias = (0.3 * torch.randn(experts, rows, generator=generator)).bfloat16()
        tensors[f"{name}_blocks"] = stored["weight_packed"].view(experts, rows, -1, 16)
        tensors[f"{name}_scales"] = stored["weight_scale"].view(experts, rows, -1)
        tensors[f"{name}_bias"] = bias
        values.append(value.view(experts, rows, columns))
        biases.append(bias.double())
    matrices = values[0][:, 0::2], values[0][:, 1::2], values[1]
    return Checkpoint(tensors, *matrices, biases[0][:, 0::2], biases[0][:, 1::2], biases[1])
