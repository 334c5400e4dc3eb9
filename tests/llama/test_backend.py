"""ggml's own tests of a back end."""

import re

from host import counts, run

CLAIMED = (
    "ADD,ADD_ID,ARGSORT,CLAMP,CONT,DIV,FILL,GET_ROWS,MUL,MUL_MAT_ID,MUL_MAT_ID_FUSION,SCALE,"
    "SET_ROWS,SIGMOID,SILU,SOFTPLUS,SOFT_MAX,SQRT,SUM_ROWS,SWIGLU,SWIGLU_CLAMP,SWIGLU_OAI,"
    "RELU,SQR,GEGLU,GEGLU_ERF,GEGLU_QUICK,REGLU,MUL_MAT_VEC_FUSION"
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
