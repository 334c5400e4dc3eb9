"""Small models in an unmodified llama.cpp, with the plug-in and without it."""

import json
from dataclasses import replace

import numpy as np
import pytest

import host
from host import FAMILIES, MODES, PROGRAMS, counts, logits
from random_gguf import Model, write

TOKENS = 96
MODELS = FAMILIES | {
    "q4_0 and q5_k": Model("qwen3moe", gate_up="Q4_0", down="Q5_K"),
    "one expert a token": Model("qwen3moe", top_k=1, gate_up="Q8_0", down="Q8_0"),
}
# One batch, and token by token as in generation.
BATCHES = {"prefill": (), "decode": ("-ub", 1)}


def runs(model, batch="prefill"):
    """Of a layer. The program first tries the context with a batch of its own."""
    return model.layers * (1 + (TOKENS if batch == "decode" else 1))


def token_errors(result, expected):
    return np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)


def model_file(model, folder, as_f32=False):
    path = folder / ("f32.gguf" if as_f32 else "model.gguf")
    write(model, path, PROGRAMS, as_f32)
    return path


def assert_as_close_to_fp32_as_ggml(model, folder, *arguments):
    """Returns the counts. The same weights in F32 tell what rounded activations cost each side."""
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
    return counts(result)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", MODELS)
def test_whole_layers_fuse_and_the_logits_stay(name, batch, tmp_path):
    found = assert_as_close_to_fp32_as_ggml(MODELS[name], tmp_path, *BATCHES[batch])
    assert found.keys() == {"layer"}
    _, declined, ran = found["layer"]
    assert (declined, ran) == (0, runs(MODELS[name], batch))


@pytest.mark.parametrize("family", FAMILIES)
def test_without_quantisation_every_token_keeps_its_logits(family, tmp_path):
    path = model_file(FAMILIES[family], tmp_path, as_f32=True)
    ours, result = logits(path, TOKENS)
    assert counts(result) == {"layer": (4, 0, 4)}
    assert token_errors(ours, logits(path, TOKENS, plugin=False)[0]).max() < 1e-5


@pytest.mark.parametrize("kind", ["BF16", "F16"])
def test_weights_of_16_bits_keep_activations_in_fp32(kind, tmp_path):
    model = Model("qwen3moe", gate_up=kind, down=kind)
    exact, _ = logits(model_file(model, tmp_path, as_f32=True), TOKENS, plugin=False)
    assert token_errors(logits(model_file(model, tmp_path), TOKENS)[0], exact).max() < 1e-5


@pytest.mark.parametrize("batch", BATCHES)
def test_the_experts_fuse_when_routing_runs_elsewhere(batch, tmp_path):
    model = replace(FAMILIES["qwen3moe"], router="Q8_0")
    found = assert_as_close_to_fp32_as_ggml(model, tmp_path, *BATCHES[batch])
    assert found.keys() == {"experts"}
    assert found["experts"][1:] == (0, runs(model, batch))


@pytest.mark.parametrize(("gate_up", "down"), [("Q5_0", "Q5_0"), ("Q8_0", "Q5_0")])
def test_another_format_stays_with_ggml(gate_up, down, tmp_path):
    found = assert_as_close_to_fp32_as_ggml(Model("qwen3moe", gate_up=gate_up, down=down), tmp_path)
    assert not found.keys() & {"layer", "experts"}


def test_threads_and_the_way_of_loading_change_no_bit(tmp_path):
    path = model_file(FAMILIES["qwen3moe"], tmp_path)
    expected, _ = logits(path, TOKENS, "-t", 1)
    for arguments in (("-t", 3), ("-t", 1, "--load-mode", "none")):
        ours, result = logits(path, TOKENS, *arguments)
        assert counts(result) == {"layer": (4, 0, 4)}
        np.testing.assert_array_equal(ours, expected)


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
