"""The one line that says which layers run, and that its advice can be followed."""

from dataclasses import replace

import pytest

from host import FAMILIES, PROGRAMS, logits, run, told
from random_gguf import Model, write

QWEN = FAMILIES["qwen3moe"]
FORCED = (
    ". Drop the flag `-ot ...=moefuse`: it forces weights on the plug-in that it cannot run, and "
    "ggml cannot repack them"
)
CHOOSE = ". With `-ot exps=CPU` in its place, the plug-in takes what it can run"
LEAVE_OUT = (
    ". Drop GGML_BACKEND_PATH and any `-ot ...=moefuse`, so that ggml can repack the experts"
)
IQ1 = Model("qwen3moe", gate_up="IQ1_S", down="IQ1_S")
MIXED = replace(QWEN, last_down="IQ1_S")
NO_LAYER = "runs 0 of 2 MoE layers; 2 kept out by the "
ONE_LAYER = "runs 1 of 2 MoE layers; 1 kept out by the type iq1_s"
CASES = {
    "forced": (IQ1, "exps=moefuse", NO_LAYER + "type iq1_s" + FORCED),
    "no router": (replace(IQ1, router="Q8_0"), "exps=moefuse", NO_LAYER + "type iq1_s" + FORCED),
    "not forced": (IQ1, "exps=CPU", NO_LAYER + "type iq1_s"),
    "one forced": (MIXED, "exps=moefuse", ONE_LAYER + FORCED + CHOOSE),
    "one not forced": (MIXED, "exps=CPU", ONE_LAYER),
    "dense forced": (QWEN, "blk=moefuse", "runs 2 of 2 MoE layers" + FORCED + CHOOSE),
    "an op": (Model("smallthinker"), "exps=moefuse", NO_LAYER + "op REGLU" + LEAVE_OUT),
}


@pytest.mark.parametrize("case", CASES)
def test_the_line_names_what_keeps_layers_out(case, tmp_path):
    model, override, line = CASES[case]
    write(model, tmp_path / "model.gguf", PROGRAMS)
    _, result = logits(tmp_path / "model.gguf", 8, "-ub", 2, override=override)
    assert told(result) == [line]


def test_a_batch_without_outputs_does_not_hide_the_last_layer(tmp_path):
    write(QWEN, tmp_path / "model.gguf", PROGRAMS)
    options = ("-p", 40, "-n", 0, "-ub", 8, "-r", 1, "--no-warmup")
    result = run("llama-bench", "-m", tmp_path / "model.gguf", *options, MOEFUSE_LLAMA_COUNTS="0")
    lines = [line for line in result.stderr.splitlines() if line.startswith("moefuse")]
    assert lines == ["moefuse: runs 2 of 2 MoE layers"]
