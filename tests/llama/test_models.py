"""Small models in an unmodified llama.cpp, with the plug-in and without it."""

import json
from dataclasses import replace

import numpy as np
import pytest

import host
from host import FAMILIES, IS_PACKAGED, MODES, PROGRAMS, counts, logits, told
from random_gguf import Model, write

TOKENS = 96
MODELS = FAMILIES | {
    "q4_0 and q5_k": Model("qwen3moe", gate_up="Q4_0", down="Q5_K"),
    "one expert a token": Model("qwen3moe", top_k=1, gate_up="Q8_0", down="Q8_0"),
    "latent nemotron": replace(FAMILIES["nemotron"], latent=128),
}
# Gate, up and down.
MIXES = [
    ("Q4_1", "Q5_0", "Q5_1"),
    ("Q2_K", "Q3_K", "IQ4_NL"),
    ("IQ3_S", "IQ3_XXS", "IQ4_XS"),
    ("IQ2_XXS", "IQ2_XS", "IQ2_S"),
]
# One batch, and token by token as in generation.
BATCHES = {"prefill": (), "decode": ("-ub", 1)}


def assert_all_fused(result, model, batch="prefill"):
    """Where the router reads another input than the experts, llama.cpp hands the two over apart."""
    if model.router != "F32":
        patterns = ["experts"]
    else:
        patterns = ["routing", "experts"] if model.family == "gemma4" or model.latent else ["layer"]
    found = counts(result)
    # The program first warms up with a batch of its own. The older API's runs every expert and adds
    # up only the first k, which is no layer.
    graphs = (TOKENS if batch == "decode" else 1) + (0 if IS_PACKAGED else 1)
    assert found[patterns[-1]][2] == model.layers * graphs
    assert told(result) == [f"runs {model.layers} of {model.layers} MoE layers"]
    if not IS_PACKAGED:
        assert {key: times[1:] for key, times in found.items()} == dict.fromkeys(
            patterns, (0, model.layers * graphs)
        )


def token_errors(result, expected):
    return np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)


def model_file(model, folder, as_f32=False):
    path = folder / ("f32.gguf" if as_f32 else "model.gguf")
    write(model, path, PROGRAMS, as_f32)
    return path


def assert_as_close_to_fp32_as_ggml(model, folder, *arguments):
    """Returns the run. The same weights in F32 tell what rounded activations cost each side."""
    exact, _ = logits(model_file(model, folder, as_f32=True), TOKENS, plugin=False)
    quantised = model_file(model, folder)
    stock, _ = logits(quantised, TOKENS, *arguments, plugin=False)
    ours, result = logits(quantised, TOKENS, *arguments)
    # Rounding sends the odd token to another expert, on either side, so not the worst token.
    stock_error, our_error = (
        np.quantile(token_errors(x, exact), [0.5, 0.8]) for x in (stock, ours)
    )
    print(f"against F32: ggml {stock_error}, with the plug-in {our_error}")
    assert (our_error < 1.1 * stock_error).all()
    assert (stock_error < 0.05).all()
    return result


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", MODELS)
def test_whole_layers_fuse_and_the_logits_stay(name, batch, tmp_path):
    result = assert_as_close_to_fp32_as_ggml(MODELS[name], tmp_path, *BATCHES[batch])
    assert_all_fused(result, MODELS[name], batch)


@pytest.mark.parametrize(("gate", "up", "down"), MIXES)
def test_each_projection_may_have_its_own_type(gate, up, down, tmp_path):
    model = Model("qwen3moe", gate_up=gate, up=up, down=down)
    assert_all_fused(assert_as_close_to_fp32_as_ggml(model, tmp_path), model)


@pytest.mark.parametrize("family", FAMILIES)
def test_without_quantisation_every_token_keeps_its_logits(family, tmp_path):
    path = model_file(FAMILIES[family], tmp_path, as_f32=True)
    ours, result = logits(path, TOKENS)
    assert_all_fused(result, FAMILIES[family])
    # ggml reads GELU from a table in FP16, and Gemma's embedding is 16 times a layer's output.
    bound = 2**-11 / 16 if family == "gemma4" else 1e-5
    assert token_errors(ours, logits(path, TOKENS, plugin=False)[0]).max() < bound


@pytest.mark.parametrize("kind", ["BF16", "F16"])
def test_weights_of_16_bits_keep_activations_in_fp32(kind, tmp_path):
    model = Model("qwen3moe", gate_up=kind, down=kind)
    exact, _ = logits(model_file(model, tmp_path, as_f32=True), TOKENS, plugin=False)
    assert token_errors(logits(model_file(model, tmp_path), TOKENS)[0], exact).max() < 1e-5


@pytest.mark.parametrize("batch", BATCHES)
def test_the_experts_fuse_when_routing_runs_elsewhere(batch, tmp_path):
    model = replace(FAMILIES["qwen3moe"], router="Q8_0")
    result = assert_as_close_to_fp32_as_ggml(model, tmp_path, *BATCHES[batch])
    assert_all_fused(result, model, batch)


@pytest.mark.parametrize(("gate_up", "down"), [("IQ1_S", "IQ1_S"), ("Q8_0", "IQ1_S")])
def test_another_format_stays_with_ggml(gate_up, down, tmp_path):
    model = Model("qwen3moe", gate_up=gate_up, down=down)
    found = counts(assert_as_close_to_fp32_as_ggml(model, tmp_path))
    assert not found.keys() & {"layer", "experts"}


def test_threads_and_the_way_of_loading_change_no_bit(tmp_path):
    path = model_file(FAMILIES["qwen3moe"], tmp_path)
    expected, _ = logits(path, TOKENS, "-t", 1)
    unmapped = ("--no-mmap",) if IS_PACKAGED else ("--load-mode", "none")
    for arguments in (("-t", 3), ("-t", 1, *unmapped)):
        ours, result = logits(path, TOKENS, *arguments)
        assert_all_fused(result, FAMILIES["qwen3moe"])
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.skipif(IS_PACKAGED, reason="they are those of the pinned source")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_recorded_counts_and_graphs_are_current(family, mode, tmp_path):
    def without_addresses(text):
        return [json.loads(line) | {"address": 0} for line in text.splitlines() if line]

    rows, graphs = host.record(family, mode, tmp_path)
    hint = "if this is meant, run `make record-llama`"
    assert rows == [row for row in host.recorded() if row[:2] == [host.PREFIX + family, mode]], hint
    recorded = (host.GRAPHS / f"{family}-{mode}.jsonl").read_text()
    assert without_addresses(graphs) == without_addresses(recorded), hint


def test_llama_bench_hands_the_experts_over_with_no_flag(tmp_path):
    path = model_file(FAMILIES["qwen3moe"], tmp_path)
    result = host.run("llama-bench", "-m", path, "-p", 40, "-n", 4, "-r", 1, "--no-warmup")
    assert counts(result).keys() == {"layer"}
    assert counts(result)["layer"][1:] == (0, 2 * (1 + 4))
