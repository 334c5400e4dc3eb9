"""AutoAWQ, on the last Transformers that it supports."""

import json
from pathlib import Path

from awq import AutoAWQForCausalLM
from awq.utils.packing_utils import dequantize_gemm

import writer


def write(model, recipe, folder):
    config = json.loads((Path(model) / "config.json").read_text())
    # Transformers has renamed this key since.
    config["num_experts"] = config["num_local_experts"]
    (Path(model) / "config.json").write_text(json.dumps(config))
    model = AutoAWQForCausalLM.from_pretrained(model)
    data = writer.samples(model.model.config.vocab_size).tolist()
    # Clipping wants 64 rows or more, which a small router lacks.
    model.quantize(None, recipe, calib_data=data, apply_clip=False, max_calib_seq_len=len(data[0]))
    model.save_quantized(str(folder))


def decode(folder):
    group = json.loads((folder / "config.json").read_text())["quantization_config"]["group_size"]
    return {
        name: dequantize_gemm(t["qweight"], t["qzeros"], t["scales"].float(), 4, group).T
        for name, t in writer.quantised_modules(folder).items()
    }


if __name__ == "__main__":
    writer.main(write, decode)
