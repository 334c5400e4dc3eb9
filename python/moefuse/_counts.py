"""The planner's counters."""

import json
from collections import Counter

from moefuse._native import native

# The groups of plans that were made and then given up.
discarded: Counter[str] = Counter()


def fusion_counts() -> dict[str, int]:
    """How many chains `torch.compile` has fused in this process, for each pattern that has fired.

    A chain counts when it is compiled, however often it then runs.
    """
    counts = json.loads(str(native.fusion_counts()))
    return dict(Counter({pattern: fused for pattern, (fused, _) in counts.items()}) - discarded)
