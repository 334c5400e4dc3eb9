"""A suite's results as Markdown, and the checks that make them count."""

from collections.abc import Iterable, Iterator
from statistics import median

from setups import CELLS, MOEFUSE, Record, Suite

LEAST_SPREAD = 0.9
LAYER_KERNEL = "moefuse_layer"
KERNELS_SHOWN = 12


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def faults(contender: str, results: Record) -> Iterator[str]:
    """Why this engine's times would mean nothing."""
    layers, spread = results["layers"], results["routing_spread"]
    if len(spread) != layers:
        yield f"the routing of {len(spread)} layers was seen, and there are {layers}"
    elif min(spread) < LEAST_SPREAD:
        yield f"a layer touches only {min(spread):.0%} of the experts that uniform routing would"
    once = layers if contender == MOEFUSE else 0
    for cell in CELLS:
        kernels = results["kernels"][cell.name]
        launches = sum(kernel["launches"] for kernel in kernels if LAYER_KERNEL in kernel["name"])
        # The plug-in may run a full step of prefill in two parts.
        if launches not in (once, 2 * once if cell.phase == "prefill" else once):
            yield f"{cell.name}: a step launches {LAYER_KERNEL} {launches:g} times, and not {once}"


def speeds(suite: Suite, engines: dict[str, Record]) -> str:
    """`engines` has the results of each of the suite's contenders, in their order."""
    rows = []
    for index, cell in enumerate(CELLS):
        rounds = [engine["tokens_per_second"][cell.name] for engine in engines.values()]
        ours, *stock = rates = [median(each) for each in rounds]
        noise = max(max(each) / min(each) - 1 for each in rounds)
        gain = ours / max(stock)
        verdict = f"{gain:.2f}x"
        if suite.targets:
            target = suite.targets[index]
            verdict += f", {'meets' if gain >= target else 'MISSES'} {target}x"
        rows.append([cell.name, *(f"{rate:.0f}" for rate in rates), verdict, f"{noise:.1%}"])

    ours, *stock = blocks = [engine["kv_cache_blocks"] for engine in engines.values()]
    verdict = f"{ours / max(stock):.3f}x{', SMALLER' if ours < max(stock) else ''}"
    rows.append(["KV cache, blocks", *map(str, blocks), verdict, ""])

    spreads = (f"{min(engine['routing_spread']):.0%}" for engine in engines.values())
    rows.append(["Experts touched, of uniform routing's", *spreads, "", ""])

    reference = engines[suite.stock[0]]["first_tokens"]
    same = (
        sum(a == b for a, b in zip(engine["first_tokens"], reference, strict=True))
        for engine in engines.values()
    )
    label = f"First tokens that are {suite.stock[0]}'s, of {len(reference)}"
    rows.append([label, *map(str, same), "", ""])
    return table(["Tokens/s", *engines, "Over the best stock", "Rounds differ by"], rows)


def profiles(engines: dict[str, Record]) -> Iterator[str]:
    for cell in CELLS:
        for contender, engine in engines.items():
            kernels = engine["kernels"][cell.name]
            rows = (
                [f"`{kernel['name'][:90]}`", f"{kernel['launches']:g}", f"{kernel['us']:.0f}"]
                for kernel in kernels[:KERNELS_SHOWN]
            )
            yield table([f"{cell.name}: one step of {contender}", "Launches", "us"], rows)
