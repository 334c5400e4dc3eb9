"""The same weights as other quantisers store them."""

from dataclasses import dataclass, replace

import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from vllm.model_executor.layers.quantization.utils.quant_utils import gptq_pack

from checkpoints import BOUND, worst_error
from harness import as_rank, expected, join_alone, load, tokens
from models import Model


@dataclass
class Gptq(Model):
    kind: str = "int4"

    def config(self):
        quantisation = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
        quantisation |= {"desc_act": False, "dynamic": {"-:.*attn.*": {}, r"-:.*mlp\.gate$": {}}}
        return super().config() | {"quantization_config": quantisation}

    def tensors(self):
        tensors = super().tensors()
        for name in [key.removesuffix("weight_shape") for key in tensors if "weight_shape" in key]:
            rows, columns = shape = tensors.pop(f"{name}weight_shape").tolist()
            codes = unpack_from_int32(tensors.pop(f"{name}weight_packed"), 4, torch.Size(shape))
            tensors[f"{name}qweight"] = gptq_pack(codes.T.int() + 8, 4, columns, rows).contiguous()
            tensors[f"{name}scales"] = tensors.pop(f"{name}weight_scale").T.half().contiguous()
            tensors[f"{name}qzeros"] = torch.full((columns // 32, rows // 8), 0x77777777).int()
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


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("model", "format"),
    [
        (Gptq(width=256), "int4"),
        (Static(), "fp8 without its static input scales"),
        (ModelOpt(), "fp8 without its static input scales"),
    ],
    ids=["gptq", "static", "modelopt"],
)
def test_a_layer_meets_float64_before_and_after_a_reload(tmp_path, model, format, ranks):
    join_alone()
    x, other = tokens(model), replace(model, seed=1)
    before = after = 0
    for rank in reversed(range(ranks)):
        with as_rank(rank, ranks):
            loaded = load(model, tmp_path, tensor_parallel_size=ranks)
            before += loaded(x).float()
            loaded.reload(other.tensors())
            after += loaded(x).float()
    assert loaded.line == f"moefuse runs 1 of 1 MoE layers: {format}, gate, top-k and experts."
    assert worst_error(before, expected(model, x)) < BOUND
    assert worst_error(after, expected(other, x)) < BOUND
