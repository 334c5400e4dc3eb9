"""The results as Markdown tables and as a chart."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from measure import Record
from suites import SUITES
from weights import FORMATS
from workload import parse_shape

LAUNCH_US = 1.5
CHART_COLUMNS = 4
# Figures from an earlier run on the same model of card, which stand wherever they are better.
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


@dataclass
class Cell:
    suite: str
    shape: str
    routing: str
    tokens: int
    us: float
    floor_us: float
    # By name. "recorded" is the best peer of the earlier run.
    peers: dict[str, float]

    @property
    def best_peer_us(self) -> float:
        return min(self.peers.values(), default=float("nan"))

    @property
    def flops(self) -> int:
        shape = parse_shape(self.shape)
        return 2 * self.tokens * shape.top_k * shape.expert_weights


def cells(results: Record) -> list[Cell]:
    card = results["card"]
    recorded = RECORDED.get(card["name"], {})
    bandwidth, fp8_rate, bf16_rate = (
        max(card[limit], recorded.get(limit, 0))
        for limit in ("bytes_per_second", "fp8_flops_per_second", "bf16_flops_per_second")
    )
    found: dict[tuple[str, str, str, int], Cell] = {}
    for record in sorted(results["layers"], key=lambda record: record["contender"] != "moefuse"):
        key = record["suite"], record["shape"], record["routing"], record["tokens"]
        if record["contender"] == "moefuse":
            cell = found[key] = Cell(*key, record["us"], 0, {})
            format_ = FORMATS[SUITES[cell.suite].format]
            weights = record["experts_touched"] * parse_shape(cell.shape).expert_weights
            reading = weights * format_.bytes_per_weight / bandwidth
            multiplying = cell.flops / (fp8_rate if format_.has_fp8_activations else bf16_rate)
            cell.floor_us = max(LAUNCH_US + reading * 1e6, multiplying * 1e6)
            by_shape = recorded.get("best_peer_us", {}).get(cell.suite, {})
            earlier = by_shape.get(cell.shape, {}).get(str(cell.tokens))
            if earlier and cell.routing != "skewed":
                cell.peers["recorded"] = earlier
        elif key in found:
            found[key].peers[record["contender"]] = record["us"]
    return list(found.values())


def microseconds(us: float | None) -> str:
    return "" if us is None else f"{us:.1f}" if us < 200 else f"{us:.0f}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"{title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def layer_table(rows: list[Cell]) -> str:
    peers = list(dict.fromkeys(name for cell in rows for name in cell.peers))
    return table(
        f"{rows[0].suite}, with {rows[0].routing} routing, in microseconds",
        ["Shape", "T", "moefuse", *peers, "Speed-up", "Floor", "Share", "TFLOP/s"],
        (
            [
                cell.shape,
                cell.tokens,
                microseconds(cell.us),
                *(microseconds(cell.peers.get(name)) for name in peers),
                f"{cell.best_peer_us / cell.us:.2f}x" if cell.peers else "",
                microseconds(cell.floor_us),
                f"{cell.floor_us / cell.us:.0%}",
                f"{cell.flops / cell.us / 1e6:.0f}",
            ]
            for cell in rows
        ),
    )


def tables(results: Record) -> str:
    card = results["card"]
    found = cells(results)
    parts = [
        f"{card['name']}: reads {card['bytes_per_second'] / 1e12:.2f} TB/s, "
        f"multiplies FP8 at {card['fp8_flops_per_second'] / 1e12:.0f} TFLOP/s "
        f"and BF16 at {card['bf16_flops_per_second'] / 1e12:.0f}",
        *(f"{name} did not finish: {reason}" for name, reason in results["not_run"].items()),
        *(
            layer_table([cell for cell in found if (cell.suite, cell.routing) == kind])
            for kind in dict.fromkeys((cell.suite, cell.routing) for cell in found)
        ),
        table(
            "route alone, in microseconds",
            ["Score", "E", "k", "T", "Time"],
            (
                [row["score"], row["experts"], row["top_k"], row["tokens"], f"{row['us']:.2f}"]
                for row in results["route"]
            ),
        ),
        table(
            "An eager call from Python, on the qwen3-30b shape",
            ["T", "Host, us", "With out=", "Experts", "x.neg()", "Workspace, MB", "Its bound, MB"],
            (
                [
                    row["tokens"],
                    microseconds(row["host_us"]),
                    microseconds(row["host_us_with_out"]),
                    microseconds(row["host_us_of_experts"]),
                    microseconds(row["host_us_of_negation"]),
                    row["workspace_bytes"] // 10**6,
                    row["workspace_bound"] // 10**6,
                ]
                for row in results["overheads"]
            ),
        ),
    ]
    return "\n\n".join(parts)


def draw_chart(card: str, found: list[Cell], path: Path) -> None:
    """A panel for each format and shape on the card's own kernel."""
    by_panel: dict[tuple[str, str], dict[int, float]] = {}
    for cell in found:
        suite = SUITES[cell.suite]
        if cell.peers and cell.routing == "uniform" and suite.architecture is None:
            speed_ups = by_panel.setdefault((suite.format, cell.shape), {})
            speed_ups.setdefault(cell.tokens, cell.best_peer_us / cell.us)
    if not by_panel:
        return
    rows = math.ceil(len(by_panel) / CHART_COLUMNS)
    figure = Figure(figsize=(3 * CHART_COLUMNS, 2 * rows), layout="constrained")
    for index, ((format_name, shape), speed_ups) in enumerate(by_panel.items()):
        panel = figure.add_subplot(rows, CHART_COLUMNS, index + 1)
        tokens, heights = zip(*sorted(speed_ups.items()), strict=True)
        colours = ["#1f6feb" if round(height, 2) >= 1 else "#cf222e" for height in heights]
        bars = panel.bar([*map(str, tokens)], heights, color=colours)
        panel.bar_label(bars, fmt="%.2f", fontsize=7)
        panel.axhline(1, color="#57606a", linewidth=1, linestyle="--")
        panel.tick_params(labelsize=7)
        panel.set_title(f"{format_name}, {shape}", fontsize=9)
        panel.set(ylim=(0, max(2, 1.1 * max(heights))), yticks=[])
        panel.spines[["top", "left", "right"]].set_visible(False)
    figure.suptitle(f"One MoE layer on an {card}: speed-up over the fastest peer, by tokens")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
