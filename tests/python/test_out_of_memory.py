import os
import subprocess
import sys

import pytest

# In a process of its own, which may map some megabytes more than it has. The call needs about 200.
PROGRAM = """
import resource, sys
sys.modules["torch"] = None
import moefuse, numpy as np

def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)

experts = moefuse.Experts(normal(8, 128, 256) / 16, normal(8, 256, 64))
layer = moefuse.Layer(normal(8, 256), moefuse.Routing(8, 8), experts)
x = normal(20_000, 256)
out = np.zeros_like(x)
before = layer(x[:64])

limits = resource.getrlimit(resource.RLIMIT_AS)
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (int(sys.argv[1]) << 20), limits[1]))
try:
    layer(x, out=out)
except MemoryError as error:
    print(error)
assert np.array_equal(layer(x[:64]), before)
resource.setrlimit(resource.RLIMIT_AS, limits)
assert np.array_equal(layer(x, out=out)[:64], before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("megabytes", [8, 32, 80])
def test_running_out_is_an_error_that_leaves_the_layer_usable(megabytes):
    command = [sys.executable, "-c", PROGRAM, str(megabytes)]
    # Further heaps are reserved in advance, and would hide the limit.
    environment = os.environ | {"MALLOC_ARENA_MAX": "1"}
    assert subprocess.check_output(command, env=environment, text=True) == "out of host memory\n"
