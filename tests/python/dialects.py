"""Each writer's layout of a matrix, from random codes. tests/writers has the writers themselves.

Each maps a weight's name and shape to its stored tensors and its values.
"""

import torch

from test_published_formats import E2M1, E8M0, compressed, fp8, fp8_config, scales_for, spread

WHOLE = 1 << 10


def named(name, **tensors):
    return {name.removesuffix("weight") + word: tensor for word, tensor in tensors.items()}


def packed(fields, bits=4, order=None):
    """Along the last axis, the first field lowest."""
    count = 32 // bits
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % count))
    fields = fields.unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def integers(shape, bits, group, symmetric, dtype=torch.float16):
    codes, scales = torch.randint(1 << bits, shape), scales_for(shape, (1, group), dtype)
    scales = scales * (2 * torch.randint(2, scales.shape) - 1) / 2 ** (bits - 4)
    zeros = torch.randint(1 << bits, scales.shape)
    if symmetric:
        zeros.fill_(1 << (bits - 1))
    values = (codes - spread(zeros, shape, (1, group))) * spread(scales, shape, (1, group))
    return codes, zeros, scales, values


def pack_quantized(bits=4, group=32, symmetric=True):
    def quantise(name, shape):
        codes, zeros, scales, values = integers(shape, bits, group, symmetric, torch.bfloat16)
        tensors = {"weight_packed": packed(codes, bits), "weight_scale": scales}
        if not symmetric:
            tensors["weight_zero_point"] = packed(zeros.T).T
        return named(name, weight_shape=torch.tensor(shape), **tensors), values

    return quantise


def int_quantized(name, shape):
    codes, _, scales, values = integers(shape, 8, WHOLE, symmetric=True)
    inputs = {"input_scale": torch.ones(1), "input_zero_point": torch.ones(1, dtype=torch.int8)}
    return named(name, weight=(codes - 128).to(torch.int8), weight_scale=scales, **inputs), values


def awq(name, shape):
    codes, zeros, scales, values = integers(shape, 4, 32, symmetric=False)
    qweight, qzeros = (packed(t.T, order=[0, 2, 4, 6, 1, 3, 5, 7]) for t in (codes, zeros))
    return named(name, qweight=qweight, qzeros=qzeros, scales=scales.T), values


def gptq(bits=4, group=32, symmetric=False, less_one=True):
    def quantise(name, shape):
        codes, zeros, scales, values = integers(shape, bits, group, symmetric)
        ones = packed(torch.ones(32 // bits, dtype=torch.long), bits)
        tensors = {
            "qweight": packed(codes, bits).T,
            "qzeros": packed(zeros.T, bits) - less_one * ones,
        }
        tensors["g_idx"] = (torch.arange(shape[1]) // group).int()
        return named(name, scales=scales.T, bias=torch.zeros(shape[0]).half(), **tensors), values

    return quantise


def nvfp4(modelopt):
    def quantise(name, shape):
        codes = torch.randint(16, shape)
        scales = (2**10 * scales_for(shape, (1, 16), torch.float32)).to(torch.float8_e4m3fn)
        # Gate and up have their own.
        factor = 2**-10 * (0.5 + torch.rand(shape[:-2]))
        pairs = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        tensors = {"weight": pairs, "weight_scale_2": factor, "input_scale": factor + 1}
        if not modelopt:
            tensors = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}
            tensors["input_global_scale"] = torch.ones(1)
        values = E2M1[codes] * spread(scales, shape, (1, 16)) * factor[..., None, None]
        return named(name, weight_scale=scales, **tensors), values

    return quantise


def static_fp8(scale_word, input_word):
    def quantise(name, shape):
        stored, values = fp8(scale_word, (WHOLE, WHOLE))(name, shape)
        stored = {key: tensor.squeeze() for key, tensor in stored.items()}
        return stored | named(name, **{input_word: torch.tensor(0.1)}), values

    return quantise


def method(name, **options):
    return {"quantization_config": {"quant_method": name, **options}}


def mixed(**algorithms):
    layers = {f"model.layers.1.mlp.{k}": {"quant_algo": v} for k, v in algorithms.items()}
    return method("modelopt", quant_algo="MIXED_PRECISION", quantized_layers=layers)


def gptq_config(**options):
    return method(
        "gptq", **{"bits": 4, "group_size": 32, "sym": False, "desc_act": False} | options
    )


AWQ = method("awq", bits=4, group_size=32, zero_point=True, version="GEMM")
ASYMMETRIC = compressed("pack-quantized", group_size=32, symmetric=False)
NVFP4 = method("modelopt", quant_algo="NVFP4")
STATIC_INT8 = {"num_bits": 8, "type": "int", "dynamic": False, "symmetric": False}
W8A8 = method(
    "compressed-tensors",
    format="int-quantized",
    config_groups={"W8A8": {"weights": {"strategy": "channel"}, "input_activations": STATIC_INT8}},
)
MXFP8 = fp8("weight_scale", (1, 32), E8M0, torch.uint8)
SHARED_IN_BYTES = {
    "+:.*shared_expert.*": {"bits": 8, "sym": True, "group_size": -1},
    "-:.*gate$": {},
}
# The family, what config.json gains, and the formats of routed and of shared experts.
DIALECTS = {
    "awq": ("qwen2_moe", AWQ, awq, awq),
    "gptq": ("qwen2_moe", gptq_config(), gptq(), None),
    "gptq-v2": ("mixtral", gptq_config(format="gptq_v2"), gptq(less_one=False), None),
    "gptq-dynamic": (
        "qwen2_moe",
        gptq_config(dynamic=SHARED_IN_BYTES),
        gptq(symmetric=True),
        gptq(8, WHOLE, symmetric=True),
    ),
    "zero-points": ("qwen2_moe", ASYMMETRIC, *[pack_quantized(symmetric=False)] * 2),
    "w8a16": (
        "olmoe",
        compressed("pack-quantized", num_bits=8, group_size=64),
        pack_quantized(8, 64),
        None,
    ),
    "w8a8": ("olmoe", W8A8, int_quantized, None),
    "nvfp4": ("glm4_moe", compressed("nvfp4-pack-quantized"), *[nvfp4(modelopt=False)] * 2),
    "nvfp4-stacked": ("step3p7", NVFP4, nvfp4(modelopt=True), None),
    "nvfp4-beside-mxfp8": (
        "deepseek_v3",
        mixed(experts="NVFP4", shared_experts="MXFP8"),
        nvfp4(modelopt=True),
        MXFP8,
    ),
    "nvfp4-called-fp8": (
        "deepseek_v4",
        fp8_config([128, 128]) | {"expert_dtype": "fp4", "moe_quant_algo": "NVFP4"},
        nvfp4(modelopt=True),
        fp8("scale", (128, 128), E8M0),
    ),
    "minimax-m2": (
        "minimax_m2",
        method("fp8", fmt="float8_e4m3fn", weight_block_size=[128, 128]),
        fp8("weight_scale_inv", (128, 128)),
        None,
    ),
    "autofp8": (
        "mixtral",
        method("fp8", activation_scheme="static"),
        static_fp8("weight_scale", "input_scale"),
        None,
    ),
    "transformers-static": (
        "qwen2_moe",
        method("fp8", activation_scheme="static", weight_block_size=None),
        *[static_fp8("weight_scale_inv", "activation_scale")] * 2,
    ),
}
