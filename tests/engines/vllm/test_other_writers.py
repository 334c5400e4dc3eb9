"""The same weights as other quantisers store them."""

from dataclasses import dataclass, replace

import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack

import checkpoints
from checkpoints import AWQ_ORDER, BOUND, in_words, worst_error
from harness import as_rank, expected, join_alone, load, tokens
from models import Model


@dataclass
class Gptq(Model):
    kind: str = "int4"
    # `--quantization moe_wna16` chooses the method that vLLM has for shapes that Marlin lacks.
    flag: str | None = None

    @property
    def bits(self):
        return checkpoints.CONFIGS[self.kind]["config_groups"]["g"]["weights"]["num_bits"]

    def config(self):
        quantisation = {"quant_method": "gptq", "bits": self.bits, "group_size": 32, "sym": True}
        quantisation |= {"desc_act": False, "dynamic": {"-:.*attn.*": {}, r"-:.*mlp\.gate$": {}}}
        return super().config() | {"quantization_config": quantisation}

    def tensors(self):
        tensors, bits = super().tensors(), self.bits
        middle = 1 << (bits - 1)
        for name in [key.removesuffix("weight_shape") for key in tensors if "weight_shape" in key]:
            rows, columns = shape = tensors.pop(f"{name}weight_shape").tolist()
            codes = unpack_from_int32(tensors.pop(f"{name}weight_packed"), bits, torch.Size(shape))
            words = gptq_pack(codes.T.int() + middle, bits, columns, rows)
            tensors[f"{name}qweight"] = words.contiguous()
            tensors[f"{name}scales"] = tensors.pop(f"{name}weight_scale").T.half().contiguous()
            points = torch.full((rows, columns // 32), middle - 1)
            tensors[f"{name}qzeros"] = gptq_pack(points, bits, *points.shape).T.contiguous()
            tensors[f"{name}g_idx"] = torch.arange(columns).int() // 32
        return tensors


@dataclass
class Static(Model):
    kind: str = "fp8_tensor"

    def config(self):
        config = super().config()
        config["quantization_config"]["activation_scheme"] = "static"
        return config

    def tensors(self):
        tensors = super().tensors()
        scales = [name for name in tensors if name.endswith("weight_scale")]
        return tensors | {name.replace("weight_", "input_"): torch.tensor(0.01) for name in scales}


@dataclass
class ModelOpt(Static):
    def config(self):
        config = super().config()
        dense = config["quantization_config"]["ignored_layers"]
        quantisation = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": dense}
        return config | {"quantization_config": quantisation}


@dataclass
class Mxfp8(Model):
    """FP8 has all of MXFP4's values."""

    kind: str = "mxfp4"

    def config(self):
        config = super().config()
        scheme = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32}
        scheme |= {"symmetric": True, "scale_dtype": "torch.uint8"}
        group = {"weights": scheme, "input_activations": {**scheme, "dynamic": True}}
        groups = {"g": {"targets": ["Linear"], **group}}
        config["quantization_config"] |= {"format": "mxfp8-quantized", "config_groups": groups}
        return config

    def tensors(self):
        tensors = super().tensors()
        for name in [key for key in tensors if key.endswith("_packed")]:
            pairs = tensors.pop(name).long()
            values = checkpoints.E2M1[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]
            tensors[name.removesuffix("_packed")] = values.to(torch.float8_e4m3fn)
        return tensors


@dataclass
class ModelOptMxfp8(Mxfp8):
    def config(self):
        config = super().config()
        dense = config["quantization_config"]["ignore"]
        quantisation = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": dense}
        return config | {"quantization_config": quantisation}


OTHERS = {
    "gptq": (Gptq(width=256), "int4"),
    "gptq_int8": (Gptq(kind="w8a16", width=256), "int8"),
    "fallback": (Gptq(flag="moe_wna16"), "int4"),
    "fallback_int8": (Gptq(kind="w8a16", flag="moe_wna16"), "int8"),
    "static": (Static(), "fp8 without its static input scales"),
    "modelopt": (ModelOpt(), "fp8 without its static input scales"),
    "mxfp8": (Mxfp8(), "fp8"),
    "modelopt_mxfp8": (ModelOptMxfp8(), "fp8"),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("model", "format"), OTHERS.values(), ids=OTHERS)
def test_a_layer_meets_float64_before_and_after_a_reload(tmp_path, model, format, ranks):
    join_alone()
    x, other = tokens(model), replace(model, seed=1)
    before = after = direct = 0
    flag = getattr(model, "flag", None)
    for rank in reversed(range(ranks)):
        with as_rank(rank, ranks):
            loaded = load(model, tmp_path, tensor_parallel_size=ranks, quantization=flag)
            before += loaded(x).float()
            loaded.reload(other.tensors())
            after += loaded(x).float()
            loaded.model.load_weights(model.tensors().items())
            direct += loaded(x).float()
    assert loaded.line == f"moefuse runs 1 of 1 MoE layers: {format}, gate, top-k and experts."
    assert worst_error(before, expected(model, x)) < BOUND
    assert worst_error(after, expected(other, x)) < BOUND
    assert torch.equal(direct, before)


def test_the_checkpoints_here_are_packed_as_vllm_packs_them():
    nibbles = torch.randint(16, (16, 32), generator=torch.Generator().manual_seed(0))
    assert torch.equal(in_words(nibbles, AWQ_ORDER), awq_pack(nibbles, 4, 16, 32))
    assert torch.equal(in_words(nibbles.T).T, gptq_pack(nibbles, 4, 16, 32))
