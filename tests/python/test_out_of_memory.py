import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# A call on all of x needs about 200 MB.
SETUP = """
import os, resource, sys
sys.modules["torch"] = None
import moefuse, numpy as np

def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)

def mapped():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

def allow(size):
    resource.setrlimit(resource.RLIMIT_AS, (mapped() + size, limits[1]))

limits = resource.getrlimit(resource.RLIMIT_AS)
experts = moefuse.Experts(normal(8, 128, 256) / 16, normal(8, 256, 64))
layer = moefuse.Layer(normal(8, 256), moefuse.Routing(8, 8), experts)
x = normal(20_000, 256)
out = np.zeros_like(x)

# Holes in the heap serve Python's and OpenMP's small blocks, so that it is the layer that runs out.
blocks = [bytes(8192) for _ in range(256)]
del blocks[::2]
"""

# What is mapped is then what is in use: nothing is reserved ahead, and large blocks go back.
ALLOCATOR = {"PYTHONMALLOC": "malloc", "MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}


def output_of(program, **variables):
    command = [sys.executable, "-c", SETUP + program]
    return subprocess.check_output(command, env=os.environ | ALLOCATOR | variables, text=True)


@pytest.mark.parametrize(
    "megabytes", [32, *(pytest.param(m, marks=pytest.mark.full) for m in (8, 80))]
)
def test_running_out_is_an_error_that_leaves_the_layer_usable(megabytes):
    program = f"""
before = layer(x[:64])
allow({megabytes} << 20)
start = mapped()
try:
    layer(x, out=out)
except MemoryError as error:
    print(error, "| MB kept:", max(mapped() - start, 0) >> 20)
assert np.array_equal(layer(x[:64]), before)
resource.setrlimit(resource.RLIMIT_AS, limits)
assert np.array_equal(layer(x, out=out)[:64], before)
"""
    assert output_of(program) == "out of host memory | MB kept: 0\n"


def test_scratch_that_only_just_fits_leaves_room_for_the_stack():
    # One token takes less stack than many. The search ends on the page where a call starts to fit.
    program = """
def fits(pages):
    if os.fork() == 0:
        allow(pages * resource.getpagesize())
        try:
            layer(x[:512], out=out[:512])
        except MemoryError:
            os._exit(3)
        os._exit(0)
    return {0: True, 3: False}[os.waitstatus_to_exitcode(os.wait()[1])]

layer(x[:1])
too_few, enough = 0, 1 << 13
print(fits(too_few), fits(enough))
while enough - too_few > 1:
    middle = (too_few + enough) // 2
    too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
"""
    assert output_of(program, OMP_NUM_THREADS="1") == "False True\n"


def test_threads_share_scratch_and_it_goes_with_the_last_layer():
    program = """
from concurrent.futures import ThreadPoolExecutor

threads = [ThreadPoolExecutor(1) for _ in range(3)]
for thread in threads:
    thread.submit(layer, x[:1]).result()
start = mapped()
for thread in threads:
    thread.submit(lambda: layer(x, out=out)).result()
print("workspaces:", round((mapped() - start) / 200e6))
del layer, experts
print("MB kept:", max(mapped() - start, 0) >> 20)
"""
    assert output_of(program) == "workspaces: 1\nMB kept: 0\n"


def test_an_error_keeps_no_memory():
    program = """
start = mapped()
try:
    layer(x[:1, :32])
except ValueError:
    print("MB kept:", max(mapped() - start, 0) >> 20)
"""
    assert output_of(program) == "MB kept: 0\n"


def test_an_error_has_no_frames_of_an_earlier_one():
    program = """
import traceback, tvm_ffi

def call():
    layer(x, out=out)

def frames_of(function):
    try:
        function()
    except MemoryError as error:
        return len(traceback.extract_tb(error.__traceback__))

# tvm-ffi reads symbols for a callback's first error, which needs memory.
frames_of(tvm_ffi.convert(lambda: bytes(1 << 60)))
layer(x[:64])
allow(16 << 20)
first = frames_of(call)
frames_of(tvm_ffi.convert(call))
print("frames gained:", frames_of(call) - first)
"""
    assert output_of(program) == "frames gained: 0\n"
