"""ggml's own tests of a back end, and hosts that the plug-in must refuse."""

import re
import subprocess

import pytest

from host import counts, run

CLAIMED = (
    "ADD,ADD_ID,ARGSORT,CLAMP,CONT,DIV,FILL,GET_ROWS,MUL,MUL_MAT_ID,MUL_MAT_ID_FUSION,SCALE,"
    "SET_ROWS,SIGMOID,SILU,SOFTPLUS,SOFT_MAX,SQRT,SUM_ROWS,SWIGLU,SWIGLU_CLAMP,SWIGLU_OAI,"
    "GEGLU,GEGLU_ERF,GEGLU_QUICK,REGLU,MUL_MAT_VEC_FUSION"
)


def passed_cases(operations):
    result = run("test-backend-ops", "test", "-b", "moefuse", "-o", operations)
    passed, total = map(int, re.search(r"(\d+)/(\d+) tests passed", result.stdout).groups())
    print(f"{passed} of {total} cases passed, with {counts(result)}")
    assert passed == total > 0
    return re.findall(r"^ +\w+\((.*)\): .*OK", result.stdout, re.MULTILINE), counts(result)


def test_the_claimed_ops_pass():
    passed_cases(CLAIMED)


def test_every_weighted_sum_runs_on_our_kernel():
    cases, found = passed_cases("MOE_REDUCE")
    assert found == {"reduce": (len(cases), 0, len(cases))}


def has_a_spec(case):
    value = {key: int(number) for key, number in re.findall(r"(\w+)=(\d+)", case)}
    # A softmax after selection, with a bias or groups on the bare logits.
    limits_logits = value["gating_func"] == 2 and (
        value["bias_probs"] or value["n_expert_groups"] > 1
    )
    return value["n_expert_used"] <= 32 and not limits_logits


def test_every_router_that_a_spec_describes_runs_on_our_kernel():
    cases, found = passed_cases("TOPK_MOE")
    ours = sum(map(has_a_spec, cases))
    assert found == {"routing": (ours, len(cases) - ours, ours)}


@pytest.mark.parametrize(
    ("function", "answer", "message"),
    [
        ("ggml_version", "0.9.4", r"built for ggml [\d.]+ \(\w+\), and this program has 0.9.4"),
        ("ggml_commit", "0123abc", r"this program has [\d.]+ \(0123abc\)"),
        ("ggml_op_name", "ADD1", "is ADD_ID in the plug-in's ggml, and ADD1 in this program's"),
    ],
)
def test_another_ggml_is_refused_and_the_program_goes_on(function, answer, message, tmp_path):
    other = tmp_path / "other.so"
    source = f'const char* {function}() {{ return "{answer}"; }}'
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", other, "-"], input=source.encode(), check=True
    )
    result = run("llama-bench", "--list-devices", LD_PRELOAD=str(other))
    assert re.search(f"moefuse: not loaded: .*{message}", result.stderr)
    assert "moefuse" not in result.stdout
    assert "moefuse" in run("llama-bench", "--list-devices").stdout
