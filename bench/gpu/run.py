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
from suites import SUITES
from workload import ROUTINGS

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


def isolated(job: Callable[..., Iterator[Record]], *arguments: object) -> Iterator[Record]:
    """A job's results. It runs in a process of its own, so a peer that fails takes nothing else."""
    # A process that has touched CUDA cannot be forked, and importing moefuse's binding does.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    results: multiprocessing.Queue[Record | str | None] = context.Queue()
    process = context.Process(target=serve, args=(results, job, *arguments))
    process.start()
    try:
        while isinstance(result := results.get(timeout=PATIENCE_SECONDS), dict):
            yield result
    except queue.Empty:
        result = f"no result within {PATIENCE_SECONDS} s"
    finally:
        process.kill()
        process.join()
    if result:
        raise ChildProcessError(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=SUITES, default=list(SUITES), help="suites")
    parser.add_argument("--shapes", nargs="+", help="names, or HxIxExK")
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--output", type=Path, default=Path("build/bench-gpu"), help="a folder")
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    results: Record = {
        "card": [*isolated(measure.card)].pop(),
        "route": list(isolated(measure.route_alone)),
        "overheads": list(isolated(measure.overheads)),
        "layers": [],
        "not_run": {},
    }

    def save() -> None:
        """After every result, so that a run which is interrupted keeps what it has."""
        (options.output / "results.json").write_text(json.dumps(results, indent=1))

    jobs = [("moefuse", name) for name in options.formats]
    # The FP8 peers take longest to compile.
    jobs += [(peer, name) for name in reversed(options.formats) for peer in SUITES[name].peers]
    for contender, name in (job for job in jobs if job[0] in options.contenders):
        print(f"timing {contender} in {name}", file=sys.stderr)
        suite = SUITES[name]
        routings = options.routings or suite.routings[: None if contender == "moefuse" else 1]
        cells = options.shapes or suite.shapes, options.tokens or suite.tokens, routings
        try:
            for record in isolated(measure.layers, contender, name, *cells):
                results["layers"].append(record)
                save()
        except ChildProcessError as failure:
            results["not_run"][f"{contender} in {name}"] = str(failure)
            save()

    print(report.tables(results))
    report.draw_chart(results["card"]["name"], report.cells(results), options.output / "chart.svg")
    sys.exit(any(job.startswith("moefuse") for job in results["not_run"]))


if __name__ == "__main__":
    main()
