"""Runs the router's case table, the activation and the weighted sum on this machine's GPU.

`python -m moefuse.selftest` prints a report for a bug report, and exits with 1 if a case fails.
"""

import importlib.metadata
import json
import math
import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

try:
    import torch
except ModuleNotFoundError:
    sys.exit("The self-test reaches the GPU through PyTorch: pip install torch")

from moefuse import _mps
from moefuse._layer import route
from moefuse._native import native
from moefuse._spec import Activation, Routing, by_name

_BOUND = 3e-6
_SMALLEST_BOUNDED = 1e-12
_FAULTS_SHOWN = 10

# Returns the worst error as a share of its bound, or raises.
_Check = Callable[[str], float]


def main() -> int:
    device = "mps" if torch.mps.is_available() else "cuda" if torch.cuda.is_available() else "cpu"
    print(f"moefuse {importlib.metadata.version('moefuse')}, PyTorch {torch.__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(f"device: {_describe(device)}")
    results = _run(device)
    faults = [f"{name}: {result}" for name, result in results.items() if isinstance(result, str)]
    for fault in faults[:_FAULTS_SHOWN]:
        print(f"FAILED {fault}")
    print(f"{len(results) - len(faults)} of {len(results)} cases passed")
    if shares := [result for result in results.values() if not isinstance(result, str)]:
        print(f"their worst error against float64 is {max(shares):.2f} of its bound")
    return 1 if faults else 0


def _describe(device: str) -> str:
    if device == "mps":
        fast_math = os.environ.get("PYTORCH_MPS_FAST_MATH", "unset")
        return f"mps, {torch.backends.mps.get_name()}, PYTORCH_MPS_FAST_MATH {fast_math}"
    if device == "cuda":
        return f"cuda, {torch.cuda.get_device_name()}"
    return "cpu, as PyTorch found no GPU"


def _run(device: str) -> dict[str, float | str]:
    """Each case's worst error as a share of its bound, or its fault."""
    results: dict[str, float | str] = {}
    for name, check in _cases():
        try:
            results[name] = check(device)
        # Metal's compiler reports through SyntaxError.
        except (AssertionError, RuntimeError, SyntaxError, ValueError) as error:
            results[name] = " ".join(str(error).split())[:400]
    return results


def _cases() -> Iterator[tuple[str, _Check]]:
    table = json.loads(str(native.route_cases()))
    for case in table["known"]:
        yield case["name"], partial(_check_known, case)
    for case in table["random"]:
        yield case["name"], partial(_check_random, case)
    for score in ("softmax", "sigmoid", "sqrt_softplus"):
        yield f"{score}_WholeRange", partial(_check_whole_range, Routing(32, 32, score))
    for dtype, activation in (
        (torch.float32, Activation()),
        (torch.float16, Activation("swigluoai")),
        (torch.bfloat16, Activation(clamp=3.0, clamp_after=True)),
    ):
        yield f"activation in {dtype}", partial(_check_activation, activation, dtype)
        yield f"reduce in {dtype}", partial(_check_reduce, dtype)


def _check_known(case: dict[str, Any], device: str) -> float:
    routing = Routing(**case["routing"])

    def row(text: str) -> torch.Tensor:
        return _numbers(text).float().repeat(routing.num_experts)[: routing.num_experts]

    bias = row(case["bias"]) if case["bias"] else None
    ids, weights = _route(row(case["logits"])[None], routing, bias, device)
    if ids[0].tolist() != case["ids"]:
        raise AssertionError(f"expected ids {case['ids']}, got {ids[0].tolist()}")
    return _compare_weights(weights, case["weights"]) if case["weights"] else 0.0


def _check_random(case: dict[str, Any], device: str) -> float:
    routing = Routing(**case["routing"])
    experts = routing.num_experts
    logits = (3 * _normal(2, 67, experts) - 1).to(getattr(torch, case["dtype"]))
    bias = 0.2 * _normal(1, experts) if case["has_bias"] else None
    share = _judge(logits, routing, bias, device)
    logits[0], logits[1], logits[2, experts // 2] = math.nan, -math.inf, math.inf
    _oracle(logits[:4], routing, bias, _route(logits[:4], routing, bias, device)[0])
    return share


def _check_whole_range(routing: Routing, device: str) -> float:
    """With k = E every score is a weight, down to the smallest that has a bound."""
    steps = torch.arange(256 * routing.top_k, dtype=torch.float64)
    sweep = -60 + 2.9 * (steps % routing.top_k) + 3.6e-4 * steps
    return _judge(sweep.float().view(256, -1), routing, None, device)


def _check_activation(activation: Activation, dtype: torch.dtype, device: str) -> float:
    both = (5 * _normal(3, 5, 600)).to(dtype)
    out = torch.empty(5, 300, dtype=dtype, device=device)
    gate, up = both.to(device).chunk(2, -1)
    if _mps.holds(out):
        _mps.activate(activation, gate, up, out)
    else:
        native.make_activate(*by_name(activation))(gate, up, out)
    gate, up = both.double().chunk(2, -1)
    limit = activation.clamp or math.inf
    gate = gate if activation.clamp_after else gate.clamp(max=limit)
    swish = (gate * (activation.alpha * gate).sigmoid()).clamp(max=limit)
    expected = swish * (up.clamp(-limit, limit) + activation.up_bias)
    return _compare(out, expected, (_BOUND + torch.finfo(dtype).eps) * expected.abs() + 1e-6)


def _check_reduce(dtype: torch.dtype, device: str) -> float:
    values, weights = _normal(4, 5, 37, 70).to(dtype), _normal(5, 5, 37)
    out = torch.empty(5, 70, dtype=dtype, device=device)
    (_mps.reduce if _mps.holds(out) else native.reduce)(values.to(device), weights.to(device), out)
    terms = values.double() * weights[..., None]
    expected = terms.sum(1)
    bound = _BOUND * terms.abs().sum(1) + torch.finfo(dtype).eps * expected.abs()
    return _compare(out, expected, bound)


def _route(logits: torch.Tensor, routing: Routing, bias: Any, device: str) -> list[torch.Tensor]:
    choice = route(logits.to(device), routing, None if bias is None else bias.to(device))
    return [part.cpu() for part in choice]


def _judge(logits: torch.Tensor, routing: Routing, bias: Any, device: str) -> float:
    ids, weights = _route(logits, routing, bias, device)
    return _compare_weights(weights, _oracle(logits, routing, bias, ids))


def _oracle(logits: torch.Tensor, routing: Routing, bias: Any, ids: torch.Tensor) -> str:
    """Float64's weights for `ids`, if it agrees with them."""
    verdict = json.loads(str(native.judge_route(*by_name(routing), logits, bias, ids)))
    if "fault" in verdict:
        raise AssertionError(verdict["fault"])
    return str(verdict["weights"])


def _compare_weights(weights: torch.Tensor, numbers: str) -> float:
    expected = _numbers(numbers)
    bound = torch.where(expected > _SMALLEST_BOUNDED, _BOUND * expected, _SMALLEST_BOUNDED)
    return _compare(weights.flatten(), expected, bound)


def _compare(result: torch.Tensor, expected: torch.Tensor, bound: torch.Tensor) -> float:
    result, expected = result.cpu().double().flatten(), expected.flatten()
    shares = ((result - expected).abs() / bound.flatten()).nan_to_num(math.inf)
    worst = int(shares.argmax())
    if shares[worst] > 1:
        right, wrong = float(expected[worst]), float(result[worst])
        raise AssertionError(f"element {worst}: expected {right:.9g}, got {wrong:.9g}")
    return float(shares[worst])


def _numbers(text: str) -> torch.Tensor:
    return torch.tensor([float(word) for word in text.split()], dtype=torch.float64)


def _normal(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


if __name__ == "__main__":
    sys.exit(main())
