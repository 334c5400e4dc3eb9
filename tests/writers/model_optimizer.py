"""NVIDIA's ModelOpt."""

import copy

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

import writer


def write(model, recipe, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    config = copy.deepcopy(getattr(mtq, recipe["preset"]))
    for pattern, preset in recipe.get("except", {}).items():
        for entry in getattr(mtq, preset)["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                config["quant_cfg"].append(
                    entry | {"quantizer_name": pattern + entry["quantizer_name"]}
                )
    config["quant_cfg"].append({"quantizer_name": "*attn*", "enable": False})
    mtq.quantize(model, config, lambda model: model(writer.samples(model.config.vocab_size)))
    # The export runs the model once, and simulating FP4 or MXFP8 takes CUDA.
    for module in model.modules():
        if isinstance(module, mtq.nn.TensorQuantizer):
            module.disable_quant()
    export_hf_checkpoint(model, export_dir=folder)


def decode_matrix(tensors):
    codes, scale = tensors["weight"], tensors["weight_scale"]
    if codes.dim() == 3:
        # Such a stack is stored transposed, and has one global scale.
        scales = scale.mT if scale.dim() else scale.expand(len(codes))
        experts = [{"weight": c.T, "weight_scale": s} for c, s in zip(codes, scales, strict=True)]
        return torch.stack([decode_matrix(tensors | expert).T for expert in experts])
    if "weight_scale_2" in tensors:
        shape = torch.Size([len(codes), 2 * codes.shape[1]])
        options = {"double_scale": tensors["weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale, **options)
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    if codes.dtype == torch.int8:
        return from_quantized_weight(codes, scale, "int8_wo", torch.float32)
    matrix = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() == 4:
        return matrix.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return matrix.dequantize(scale=scale.reshape(-1, 1))


def decode(folder):
    return {name: decode_matrix(t) for name, t in writer.quantised_modules(folder).items()}


if __name__ == "__main__":
    writer.main(write, decode)
