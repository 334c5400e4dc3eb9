"""SGLang's whole engine on a GPU, with CUDA graphs, beside the same engine without moefuse."""

import base64
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import small_checkpoints
from server import Server

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and find_spec("sgl_kernel")),
    reason="needs SGLang's own kernels, on a GPU",
)

LAYERS, PROMPT_TOKENS, NEW_TOKENS = 2, 24, 16
PROMPTS = torch.randint(
    2, small_checkpoints.VOCABULARY, (4, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)
).tolist()
# The format in the log line, and flags for both servers.
CASES = {
    "qwen3_bf16": ("bf16", []),
    # The default kernel takes minutes to compile.
    "qwen3_int4": ("int4", ["--moe-runner-backend", "triton"]),
    "deepseek_fp8": ("fp8", ["--enforce-shared-experts-fusion"]),
    "gpt_oss": ("mxfp4", []),
}


def log_probabilities(answers):
    """[prompts, tokens - 1]: from the prefill, and then from each decode step."""
    rows = [info["input_token_logprobs"][1:] + info["output_token_logprobs"] for info in answers]
    return torch.tensor([[entry[0] for entry in row] for row in rows])


def rescored(server, answers):
    """What one prefill on `server` gives the same tokens."""
    rows = [info["input_token_logprobs"] + info["output_token_logprobs"] for info in answers]
    texts = [[entry[1] for entry in row] for row in rows]
    return log_probabilities(server.generate(texts, 1))[:, :-1]


@pytest.fixture(scope="module", params=CASES)
def pair(request, tmp_path_factory):
    name, home = request.param, tmp_path_factory.mktemp(request.param)
    format, flags = CASES[name]
    model, other = home / "model", home / "other_experts"
    small_checkpoints.write(model, name, LAYERS)
    with (
        Server(model, home / "moefuse", *flags) as ours,
        Server(model, home / "stock", *flags, enabled=False) as stock,
    ):
        small_checkpoints.write(other, name, LAYERS, seed=1)
        yield SimpleNamespace(ours=ours, stock=stock, model=model, other=other, format=format)


def test_logs_one_line(pair):
    pair.ours.wait()
    lines = [line for line in pair.ours.log.read_text().splitlines() if "moefuse runs" in line]
    assert len(lines) == 1
    assert lines[0].endswith(f"moefuse runs 2 of 2 MoE layers: {pair.format}, experts alone.")


def test_agrees_with_stock_and_follows_reloads(pair):
    answers = pair.ours.generate(PROMPTS, NEW_TOKENS)
    ours = log_probabilities(answers)
    errors = (ours - rescored(pair.stock, answers)).abs()
    prefill, decode = errors[:, :PROMPT_TOKENS].mean(), errors[:, PROMPT_TOKENS:].mean()
    print(f"{pair.format}: from stock, {prefill:.4f} in prefill and {decode:.4f} in decode")
    assert "moefuse runs" not in pair.stock.log.read_text()

    # How far wrong experts move these numbers is the yardstick.
    pair.ours.load(pair.other)
    moved = (ours - rescored(pair.ours, answers)).abs().mean()
    print(f"{pair.format}: from other experts, {moved:.4f}")
    assert prefill < moved / 10
    assert decode < moved / 10

    # The decode graphs, which were captured before the reload, read the new weights.
    later = pair.ours.generate(PROMPTS, NEW_TOKENS)
    stale = (log_probabilities(later) - rescored(pair.ours, later))[:, PROMPT_TOKENS:].abs().mean()
    assert stale < moved / 10


@pytest.fixture
def qwen(tmp_path):
    small_checkpoints.write(tmp_path / "model", "qwen3_bf16", LAYERS)
    return tmp_path / "model"


def test_deterministic_mode_and_captured_routing(qwen, tmp_path):
    flags = "--enable-deterministic-inference", "--enable-return-routed-experts"
    with Server(qwen, tmp_path / "moefuse", *flags) as server:
        together = server.generate(PROMPTS, NEW_TOKENS, return_routed_experts=True)
        alone = server.generate(PROMPTS[2:3], NEW_TOKENS, return_routed_experts=True)
        assert "moefuse runs 2 of 2" in server.log.read_text()
    assert torch.equal(log_probabilities(alone)[0], log_probabilities(together)[2])
    assert alone[0]["routed_experts"] == together[2]["routed_experts"]
    recorded = bytearray(base64.b64decode(alone[0]["routed_experts"]))
    ids = torch.frombuffer(recorded, dtype=torch.int32).view(-1, LAYERS, small_checkpoints.K)
    assert len(ids) == PROMPT_TOKENS + NEW_TOKENS - 1
    assert (ids[..., 0] != ids[..., 1]).all()


def test_prefill_graphs_that_torch_compile_cuts(qwen, tmp_path):
    flags = "--cuda-graph-backend-prefill", "tc_piecewise"
    with Server(qwen, tmp_path / "moefuse", *flags) as server:
        answers = server.generate(PROMPTS, NEW_TOKENS)
        # These prompts are longer than the largest graph.
        eager = rescored(server, answers)
        log = server.log.read_text()
    assert "moefuse runs 2 of 2" in log
    assert "backend=tc_piecewise" in log
    # Wrong experts move these by over 1.
    assert (log_probabilities(answers) - eager).abs().mean() < 0.1


def test_wakes_from_released_memory(qwen, tmp_path):
    with Server(qwen, tmp_path / "moefuse", "--enable-memory-saver") as server:
        before = log_probabilities(server.generate(PROMPTS[:1], NEW_TOKENS))
        server.post("release_memory_occupation")
        server.post("resume_memory_occupation")
        server.load(qwen)
        after = log_probabilities(server.generate(PROMPTS[:1], NEW_TOKENS))
        assert "moefuse runs 2 of 2" in server.log.read_text()
    assert torch.equal(before, after)
