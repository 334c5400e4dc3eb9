"""Requests to a running engine: their speed, their kernels and their routing."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile
from vllm import LLM, RequestOutput, SamplingParams
from vllm.model_executor.layers.fused_moe import MoERunner

from setups import BATCHED_TOKENS, Cell, Record

Prompts = list[list[int]]

# Enough for the largest batch's prompts to pass, and for the scheduler to get a step ahead.
SETTLING_STEPS = 6
PROFILED_STEPS = 2


def random_prompts(llm: LLM, cell: Cell) -> Prompts:
    vocabulary = llm.model_config.get_vocab_size()
    generator = torch.Generator().manual_seed(cell.batch)
    return torch.randint(vocabulary, (cell.batch, cell.prompt_tokens), generator=generator).tolist()


def submit(llm: LLM, prompts: Prompts, new_tokens: int) -> Iterator[list[RequestOutput]]:
    """Queues the requests. Each item of the result runs the engine for one step."""
    engine = llm.llm_engine
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, greedy)

    def steps() -> Iterator[list[RequestOutput]]:
        while engine.has_unfinished_requests():
            yield engine.step()

    return steps()


def generate(llm: LLM, prompts: Prompts, new_tokens: int) -> Prompts:
    steps = submit(llm, prompts, new_tokens)
    newest = {output.request_id: output.outputs[0].token_ids for step in steps for output in step}
    return [list(newest[str(index)]) for index in range(len(prompts))]


def tokens_per_second(llm: LLM, cell: Cell, decode_steps: int) -> float:
    prompts = random_prompts(llm, cell)
    if cell.phase == "prefill":
        steps = submit(llm, prompts, 1)
        start = time.perf_counter()
        list(steps)
        return cell.batch * cell.prompt_tokens / (time.perf_counter() - start)
    steps = submit(llm, prompts, SETTLING_STEPS + decode_steps)
    ends = [time.perf_counter() for outputs in steps if len(outputs) == cell.batch]
    return cell.batch * decode_steps / (ends[-1] - ends[-1 - decode_steps])


def kernels_of_a_step(llm: LLM, cell: Cell) -> list[Record]:
    """Each kernel's launches and microseconds, the longest first."""
    prompts = random_prompts(llm, cell)
    if cell.phase == "prefill":
        steps = window = submit(llm, prompts[: BATCHED_TOKENS // cell.prompt_tokens], 1)
        count = 1
    else:
        steps = submit(llm, prompts, 2 * SETTLING_STEPS + PROFILED_STEPS)
        list(islice(steps, SETTLING_STEPS))
        window, count = islice(steps, PROFILED_STEPS), PROFILED_STEPS
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        list(window)
        torch.cuda.synchronize()
    list(steps)
    kernels = [
        {"name": row.key, "launches": row.count / count, "us": row.device_time_total / count}
        for row in profiler.key_averages()
        if row.device_time_total
    ]
    return sorted(kernels, key=lambda kernel: -kernel["us"])


def routing_spread(llm: LLM, cell: Cell, top_k: int) -> list[float]:
    """For each layer, the experts that a decode step touches, over what uniform routing would.

    Nothing can be watched inside a CUDA graph, so the generated text is read again as prompts.
    """
    prompts = random_prompts(llm, cell)
    continuations = generate(llm, prompts, SETTLING_STEPS)
    texts = [(old + new)[len(new) :] for old, new in zip(prompts, continuations, strict=True)]
    spread = []

    def watch(
        gate: Any, forward: Callable[..., object], x: torch.Tensor, logits: torch.Tensor, *rest: Any
    ) -> object:
        last = slice(cell.prompt_tokens - 1, None, cell.prompt_tokens)
        scores = logits[last] if gate is None else x[last] @ gate.weight.to(x.dtype).T
        experts = scores.shape[1]
        uniform = experts * (1 - (1 - top_k / experts) ** cell.batch)
        spread.append(len(set(scores.topk(top_k).indices.flatten().tolist())) / uniform)
        return forward(x, logits, *rest)

    [modules] = llm.apply_model(lambda model: list(model.modules()))
    with ExitStack() as patches:
        for runner in (module for module in modules if isinstance(module, MoERunner)):
            watched = partial(watch, runner.gate, runner._forward_impl)
            patches.enter_context(patch.object(runner, "_forward_impl", watched))
        generate(llm, texts, 1)
    return spread
