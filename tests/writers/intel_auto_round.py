"""Intel's auto-round, which also writes GPTQ's and AWQ's layouts."""

import json

import torch
import transformers
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from tokenizers import Tokenizer, models

import writer


def write(model, recipe, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(model)
    words = models.WordLevel({str(n): n for n in range(model.config.vocab_size)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))
    format = recipe.pop("format")
    options = {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"} | recipe
    AutoRound(model, tokenizer, **options).quantize_and_save(
        str(folder.parent / "output"), format=format
    )
    next((folder.parent / "output").rglob("config.json")).parent.rename(folder)


def decode_matrix(tensors, packing):
    codes, zeros, scales = tensors["qweight"], tensors["qzeros"], tensors["scales"].float()
    if "awq" in packing:
        return dequantize_gemm(codes, zeros, scales, 4, len(codes) // len(scales)).T
    bits = 32 * zeros.shape[1] // scales.shape[1]
    inputs = len(codes) * 32 // bits
    kind = qlinear_torch_zp if packing in ("gptq", "auto_round:auto_gptq") else qlinear_torch
    linear = kind.QuantLinear(bits, inputs // len(scales), inputs, scales.shape[1], bias=False)
    linear.qweight, linear.qzeros, linear.scales = codes, zeros, scales
    return linear(torch.eye(inputs)).T


def decode(folder):
    options = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing = options.get("packing_format", options["quant_method"])
    return {name: decode_matrix(t, packing) for name, t in writer.quantised_modules(folder).items()}


if __name__ == "__main__":
    writer.main(write, decode)
