"""Usage: generate.py MODEL REQUEST RESULT

Runs a whole engine in a process of its own. REQUEST is a JSON file with the `engine`'s arguments,
`prompts` of token ids, and a list of `steps`. RESULT gets what each step returned.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

from vllm import LLM, SamplingParams


def generate(engine, prompts, tokens=16):
    """For each prompt: all its tokens, and the log-probabilities of all but the first."""
    sampling = SamplingParams(
        max_tokens=tokens, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    sampling.detokenize = False
    results = []
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    for output in engine.generate(requests, sampling, use_tqdm=False):
        (new,) = output.outputs
        ids = [*output.prompt_token_ids, *new.token_ids]
        tables = [*output.prompt_logprobs[1:], *new.logprobs]
        values = [table[token].logprob for table, token in zip(tables, ids[1:], strict=True)]
        routes = None if new.routed_experts is None else new.routed_experts.tolist()
        results.append({"ids": ids, "logprobs": values, "routes": routes})
    return results


def alone(engine, prompts):
    return [generate(engine, [prompt])[0] for prompt in prompts]


def sleep(engine, prompts, level=1, folder=None):
    """Level 2 drops the weights, so it needs a `folder` to load them from."""
    # vLLM asserts that the GPU's free memory has grown, which other engines beside it upset.
    with patch("torch.accelerator.get_memory_info", return_value=(0, 0)):
        engine.sleep(level)
    engine.wake_up()
    return reload(engine, prompts, folder) if folder else generate(engine, prompts)


def reload(engine, prompts, folder):
    engine.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    return generate(engine, prompts)


def erase(engine, prompts):
    """A short text: with all experts, with only those in its routes, and without those that only
    its last token has."""

    def keep(model, routes):
        weights = [value for name, value in model.named_parameters() if name.endswith(".w2_weight")]
        for index, layer in enumerate(weights):
            for expert, weight in enumerate(layer.data):
                if not any(expert in token[index] for token in routes):
                    weight.zero_()

    def text():
        return generate(engine, [prompts[0][:2]], 3)[0]

    whole = text()
    engine.apply_model(lambda model: keep(model, whole["routes"]))
    needed = text()
    engine.apply_model(lambda model: keep(model, whole["routes"][:-1]))
    return whole, needed, text()


STEPS = {step.__name__: step for step in (generate, alone, sleep, reload, erase)}


def main(model, request, result):
    request = json.loads(Path(request).read_text())
    plain = {"skip_tokenizer_init": True, "max_model_len": 128, "enable_prefix_caching": False}
    engine = LLM(model, **plain, **request["engine"])
    results = [STEPS[name](engine, request["prompts"], *rest) for name, *rest in request["steps"]]
    Path(result).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
