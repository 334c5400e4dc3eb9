"""The one log line that says what moefuse runs, how, and why not the rest."""

from collections import Counter
from collections.abc import Iterable


def summary(engine: str, taken: Iterable[str], declined: Iterable[str]) -> str:
    """`taken` says how each layer runs, and `declined` gives each other layer's reason."""
    ways, reasons = Counter(taken), Counter(declined)
    total = ways.total() + reasons.total()
    if total == 0:
        return f"moefuse runs nothing: this model has no layer built on {engine}'s MoE classes."
    line = f"moefuse runs {ways.total()} of {total} MoE layers{_listed(ways)}."
    if reasons:
        line += f" {engine} runs {reasons.total()}{_listed(reasons)}."
    return line


def _listed(counts: Counter[str]) -> str:
    if len(counts) == 1:
        return f": {next(iter(counts))}"
    parts = [f"{text} ({count})" for text, count in counts.most_common()]
    return f": {'; '.join(parts)}" if parts else ""
