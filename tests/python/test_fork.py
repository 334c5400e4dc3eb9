"""A worker that is forked after its parent has run OpenMP's threads."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SETUP = """
import os, signal, sys
import numpy as np

def output():
    import moefuse

    normal = np.random.default_rng(0).standard_normal
    shapes = (8, 128, 256), (8, 256, 64), (8, 256), (99, 256)
    gate_up, down, router, x = (normal(shape, np.float32) for shape in shapes)
    return moefuse.Layer(router, moefuse.Routing(8, 2), moefuse.Experts(gate_up, down))(x).tobytes()

def in_child(function):
    reader, writer = os.pipe()
    if os.fork() == 0:
        signal.alarm(60)
        with open(writer, "wb") as pipe:
            pipe.write(function())
        os._exit(0)
    os.close(writer)
    result = open(reader, "rb").read()
    assert os.wait()[1] == 0
    return result

def threads_after_a_call():
    output()
    return bytes([len(os.listdir("/proc/self/task"))])
"""


def run(program):
    env = os.environ | {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", SETUP + program], env=env, check=True)


def test_after_our_threads():
    run("""
sys.modules["torch"] = None
expected = output()
assert in_child(output) == expected
assert in_child(lambda: output() + in_child(output)) == 2 * expected
assert in_child(threads_after_a_call)[0] >= 3
assert output() == expected
""")


def test_after_pytorchs_threads_whichever_process_imports_moefuse():
    run("""
import torch, tvm_ffi
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
first = in_child(output)
from moefuse import Layer
assert in_child(output) == first == output()
""")
