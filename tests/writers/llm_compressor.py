"""llm-compressor, whose files are compressed-tensors'."""

import json

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.utils import match_name
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe, repack_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import QuIPModifier
from transformers.monkey_patching import apply_patches, clear_patch_mapping, register_patch_mapping

import writer

IGNORE = ["lm_head", "re:.*(gate|router|router.proj|router.layer|wg|classifier|latent_proj)$"]
IGNORE += ["re:.*(vision|visual|projector|embed|attn).*", "re:.*(mlps|hyper_connection).*"]
# Dense layers, whose widths the groups need not divide.
IGNORE += [r"re:.*\.(mlp|feed_forward)\.[a-z_]*proj$"]


def scheme(preset, target="Linear", **weights):
    result = preset_name_to_scheme(preset, [target])
    result.weights = type(result.weights)(**result.weights.model_dump() | weights)
    return result


def write(model, recipe, folder):
    if "model_free" in recipe:
        model_free_ptq(model, folder, recipe["model_free"], ignore=IGNORE, device="cpu")
        return
    config = transformers.AutoConfig.from_pretrained(model)
    auto = transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):
        auto = transformers.AutoModelForImageTextToText
    elif config.model_type == "mistral4":
        auto = transformers.AutoModelForPreTraining
    with load_quantizable_moe(auto):
        model = auto.from_pretrained(model)
    groups = {f"group_{n}": scheme(**group) for n, group in enumerate(recipe["groups"])}
    ignore = recipe.get("ignore", []) + (["lm_head"] if recipe.get("routers") else IGNORE)
    steps = [QuantizationModifier(config_groups=groups, ignore=ignore)]
    if recipe.get("rotate"):
        steps.insert(0, QuIPModifier(transform_type="hadamard", transform_block_size=32))
    data = {"pipeline": "datafree"}
    if any(
        g.input_activations and g.input_activations.dynamic is not True for g in groups.values()
    ):
        rows = [{"input_ids": row} for row in writer.samples(config.get_text_config().vocab_size)]
        data = {"pipeline": "basic", "dataset": torch.utils.data.DataLoader(rows)}
    oneshot(model=model, recipe=steps, processor=object(), **data)
    if recipe.get("stacked"):
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        repack_moe(model).save_pretrained(folder)
        compressor.update_config(folder)
    else:
        model.save_pretrained(folder)


def decode_matrix(tensors, scheme):
    """In float32: in the model's dtype, each product of a code and its scale would be rounded."""
    scale = tensors["weight_scale"]
    if scale.dim() == 3:
        experts = [{k: t[e] for k, t in tensors.items()} for e in range(len(scale))]
        return torch.stack([decode_matrix(expert, scheme) for expert in experts])
    if len(tensors.get("weight_shape", ())) == 1:
        # Transformers cut it in two, with MiniMax-M3's joined gate and up.
        shape = [len(scale), scale.shape[1] * scheme.weights.group_size]
        tensors = tensors | {"weight_shape": torch.tensor(shape)}
    if scheme.format == "nvfp4-pack-quantized":
        packed = tensors["weight_packed"]
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        factor = tensors["weight_global_scale"]
        # A stack has one for the gate's rows and one for up's.
        parts = zip(codes.chunk(len(factor)), scale.float().chunk(len(factor)), factor, strict=True)
        return torch.cat(
            [dequantize(c, s, args=scheme.weights, global_scale=f) for c, s, f in parts]
        )
    tensors = tensors | {"weight_scale": scale.float() if scale.is_floating_point() else scale}
    return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)[
        "weight"
    ]


def decode(folder):
    options = json.loads((folder / "config.json").read_text())["quantization_config"]
    schemes = list(QuantizationConfig.model_validate(options).config_groups.values())
    decoded = {}
    for name, tensors in writer.quantised_modules(folder).items():
        named = [s for s in schemes if any(match_name(name, target) for target in s.targets)]
        decoded[name] = decode_matrix(tensors, (named or schemes)[0])
    return decoded


if __name__ == "__main__":
    # Patching a class imports every model. Once is enough.
    register_patch_mapping({"NoSuchClass": torch.nn.Identity})
    with apply_patches():
        clear_patch_mapping()
    writer.main(write, decode)
