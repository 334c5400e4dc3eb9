"""Times moefuse beside each installed peer on one GPU, and writes JSON and a chart."""

import argparse
import json
import multiprocessing
import queue
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import measure
import report
from contenders import CONTENDERS
from measure import Record
from workload import ROUTINGS, SHAPES

# The longest wait for one result, which may include a peer's compilation.
PATIENCE_SECONDS = 300


def serve(
    results: "queue.Queue[Record | str | None]",
    job: Callable[..., Iterator[Record]],
    *arguments: object,
) -> None:
    try:
        # The default stream cannot be captured.
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
            for record in job(*arguments):
                results.put(record)
        results.put(None)
    except Exception as error:
        results.put(f"{type(error).__name__}: {error}")


def isolated(
    job: Callable[..., Iterator[Record]], *arguments: object
) -> tuple[list[Record], str | None]:
    """A job's results, and why it stopped early. A peer that fails takes nothing else with it."""
    context = multiprocessing.get_context("fork")
    results: multiprocessing.Queue[Record | str | None] = context.Queue()
    process = context.Process(target=serve, args=(results, job, *arguments))
    process.start()
    records = []
    try:
        while isinstance(result := results.get(timeout=PATIENCE_SECONDS), dict):
            records.append(result)
    except queue.Empty:
        result = f"no result within {PATIENCE_SECONDS} s"
    process.kill()
    process.join()
    return records, result


def required(job: Callable[..., Iterator[Record]]) -> list[Record]:
    records, failure = isolated(job)
    if failure:
        sys.exit(f"bench-gpu: {job.__name__}: {failure}")
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), help="names, or HxIxExK")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 64, 512, 4096, 16384])
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=list(ROUTINGS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--output", type=Path, default=Path("build/bench-gpu"), help="a folder")
    options = parser.parse_args()

    results: Record = {"card": required(measure.card)[0], "layers": [], "not_run": {}}
    for contender in options.contenders:
        print(f"timing {contender}", file=sys.stderr)
        records, failure = isolated(
            measure.layers, contender, options.shapes, options.tokens, options.routings
        )
        results["layers"] += records
        if failure:
            results["not_run"][contender] = failure
    results["route"] = required(measure.route_alone)
    results["overheads"] = required(measure.overheads)

    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "results.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results))
    report.draw_chart(results, options.output / "chart.svg")
    sys.exit("moefuse" in results["not_run"])


if __name__ == "__main__":
    main()
