"""A vLLM model loader whose random weights behave like a model's.

vLLM's own dummy weights round to zero in FP8, so every token would go to the same experts.
"""

import zlib

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

LOAD_FORMAT = "random"
DEVIATION = 0.02
FP8_CODE_DEVIATION = 64.0
# 2^-8, which gives random e2m1 codes a deviation of 0.011.
MXFP4_SCALE_CODE = 119
# Attention averages over a sequence. At full size that average would swamp each token's own
# embedding within a few layers, and with it the routing.
ATTENTION_OUTPUT_GAIN = 0.1


def fill(name: str, parameter: torch.Tensor) -> None:
    # Seeded by name, so that every engine gets the same model.
    generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
    deviation = DEVIATION * (ATTENTION_OUTPUT_GAIN if ".o_proj." in name else 1)
    if parameter.dtype == torch.float8_e4m3fn:
        codes = torch.empty_like(parameter, dtype=torch.bfloat16)
        parameter.copy_(codes.normal_(0, FP8_CODE_DEVIATION, generator=generator).clamp_(-448, 448))
    elif name.endswith("weight_scale_inv"):
        parameter.fill_(deviation / FP8_CODE_DEVIATION)
    elif name.endswith("weight_scale"):
        parameter.fill_(MXFP4_SCALE_CODE)
    elif name.endswith("_scale"):
        pass  # The KV cache's scales keep their defaults.
    elif parameter.dtype == torch.uint8:
        parameter.random_(256, generator=generator)
    elif name.endswith("norm.weight"):
        parameter.fill_(1)
    else:
        parameter.normal_(0, 1 if "embed" in name else deviation, generator=generator)


@register_model_loader(LOAD_FORMAT)
class RandomLoader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: ModelConfig) -> None:
        """There is nothing to download."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        for name, parameter in model.named_parameters():
            fill(name, parameter.data)
