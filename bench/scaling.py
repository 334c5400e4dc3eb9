"""Time and memory of a layer on the CPU as T and E grow tenfold, each size in a new process."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import numpy.typing as npt

HIDDEN, WIDTH, TOP_K = 1024, 256, 8
SIZES = [(2048, 100), (6144, 100), (20480, 100), (2048, 300), (2048, 1000), (20480, 1000)]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def uniform(*shape: int) -> npt.NDArray[np.float32]:
    values = np.random.default_rng(0).random(shape, np.float32)
    values -= 0.5
    return values


def measure(tokens: int, count: int) -> tuple[float, float, float]:
    """The best of three calls in seconds, the tensors' megabytes, and the calls' beyond those."""
    # It would be imported where it is installed, and blur the peak.
    sys.modules["torch"] = None  # type: ignore[assignment]
    import moefuse

    gate_up, down = uniform(count, 2 * WIDTH, HIDDEN), uniform(count, HIDDEN, WIDTH)
    router, x, out = uniform(count, HIDDEN), uniform(tokens, HIDDEN), uniform(tokens, HIDDEN)
    layer = moefuse.Layer(router, moefuse.Routing(count, TOP_K), moefuse.Experts(gate_up, down))
    before = peak_megabytes()
    times = []
    for _ in range(3):
        start = time.perf_counter()
        layer(x, out=out)
        times.append(time.perf_counter() - start)
    tensors = sum(array.nbytes for array in (gate_up, down, router, x, out)) / 2**20
    return min(times), tensors, peak_megabytes() - before


def main() -> None:
    print(f"H {HIDDEN}, I {WIDTH}, k {TOP_K}, float32")
    print(f"{'T':>6}{'E':>6}{'seconds':>9}{'us a token':>12}{'tensors MB':>12}{'scratch MB':>12}")
    for tokens, count in SIZES:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds, tensors, scratch = process.submit(measure, tokens, count).result()
        each = 1e6 * seconds / tokens
        print(f"{tokens:6}{count:6}{seconds:9.2f}{each:12.0f}{tensors:12.0f}{scratch:12.0f}")


if __name__ == "__main__":
    main()
