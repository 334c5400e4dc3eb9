"""The planner's counters."""

import json

from moefuse._native import native


def fusion_counts() -> dict[str, int]:
    """How many chains `torch.compile` has fused in this process, for each pattern that has fired.

    A chain counts when it is compiled, however often it then runs.
    """
    counts = json.loads(str(native.fusion_counts()))
    return {pattern: fused for pattern, (fused, _) in counts.items() if fused}
