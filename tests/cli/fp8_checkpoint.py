"""A small block-FP8 checkpoint in DeepSeek-V3's published layout, and its layer in float64."""

import json

import numpy as np

HIDDEN, WIDTH, EXPERTS, TOP_K, GROUPS, TOP_GROUPS, SCALE = 512, 256, 32, 4, 4, 2, 2.5
BLOCK = "model.layers.1.mlp."
PARTS = ("gate_proj", "up_proj", "down_proj")
CONFIG = {
    "model_type": "deepseek_v3",
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "moe_layer_freq": 1,
    "n_group": GROUPS,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": TOP_K,
    "num_hidden_layers": 2,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
    "routed_scaling_factor": SCALE,
    "scoring_func": "sigmoid",
    "topk_group": TOP_GROUPS,
    "topk_method": "noaux_tc",
}

# NumPy has neither BF16 nor FP8, so their codes are held as unsigned integers.
FORMATS = {"float32": "F32", "uint16": "BF16", "uint8": "F8_E4M3"}
E4M3 = np.array([(c % 8 + 8 * (c >= 8)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])


def write_safetensors(path, tensors):
    header, offset = {}, 0
    for name, values in tensors.items():
        header[name] = {
            "dtype": FORMATS[values.dtype.name],
            "shape": values.shape,
            "data_offsets": [offset, offset + values.nbytes],
        }
        offset += values.nbytes
    text = json.dumps(header).encode()
    data = b"".join(values.tobytes() for values in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Fp8Checkpoint:
    def __init__(self, folder):
        self.folder = folder
        self.tensors = {}
        self.matrices = {}
        self.random = np.random.default_rng(0)

        router = self.random.normal(0, HIDDEN**-0.5, (EXPERTS, HIDDEN)).astype(np.float32)
        codes = router.view(np.uint32) >> 16
        self.router = (codes << 16).view(np.float32)
        self.bias = self.random.normal(0, 0.05, EXPERTS).astype(np.float32)
        self.tensors[BLOCK + "gate.weight"] = codes.astype(np.uint16)
        self.tensors[BLOCK + "gate.e_score_correction_bias"] = self.bias
        for expert in [*(f"experts.{e}" for e in range(EXPERTS)), "shared_experts"]:
            # Gate and up are large enough to reach a clamp of 7.
            self.add_matrix(f"{expert}.gate_proj", (WIDTH, HIDDEN), gain=3.5)
            self.add_matrix(f"{expert}.up_proj", (WIDTH, HIDDEN), gain=3.5)
            self.add_matrix(f"{expert}.down_proj", (HIDDEN, WIDTH), gain=0.1)
        self.save()

    def add_matrix(self, name, shape, gain):
        values = self.random.normal(0, 100, shape)
        codes = np.searchsorted(E4M3, np.abs(values)).clip(max=126)
        blocks = (shape[0] // 128, shape[1] // 128)
        scales = self.random.uniform(0.5, 1.5, blocks) * gain / (100 * shape[1] ** 0.5)
        scales = scales.astype(np.float32)
        self.tensors[f"{BLOCK}{name}.weight"] = (codes + 128 * (values < 0)).astype(np.uint8)
        self.tensors[f"{BLOCK}{name}.weight_scale_inv"] = scales
        self.matrices[name] = np.sign(values) * E4M3[codes] * np.kron(scales, np.ones((128, 128)))

    def save(self):
        names = list(self.tensors)
        shards = {
            "model-00001-of-000002.safetensors": names[:99],
            "model-00002-of-000002.safetensors": names[99:],
        }
        for file, held in shards.items():
            write_safetensors(self.folder / file, {name: self.tensors[name] for name in held})
        index = {"weight_map": {name: file for file, held in shards.items() for name in held}}
        (self.folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (self.folder / "config.json").write_text(json.dumps(CONFIG, indent=2))

    def expert(self, name, token):
        gate, up, down = (self.matrices[f"{name}.{part}"] for part in PARTS)
        return down @ (gate @ token * sigmoid(gate @ token) * (up @ token))

    def layer(self, token):
        token = token.astype(np.float64)
        scores = sigmoid(self.router @ token)
        keys = (scores + self.bias).reshape(GROUPS, -1)
        keys[np.argsort(-np.sort(keys)[:, -2:].sum(axis=1))[TOP_GROUPS:]] = -np.inf
        chosen = np.argsort(-keys.ravel())[:TOP_K]
        routed = sum(scores[e] * self.expert(f"experts.{e}", token) for e in chosen)
        return SCALE * routed / scores[chosen].sum() + self.expert("shared_experts", token)
