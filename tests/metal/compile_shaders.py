"""Runs the command that the arguments give on each kind of shader, whose file is added to it.

On a Mac: python tests/metal/compile_shaders.py xcrun -sdk macosx metal -c -o /dev/null
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from moefuse import Activation, Routing
from moefuse._native import native
from moefuse._spec import by_name


def shaders():
    routings = [
        Routing(128, 8, "softmax", normalize=True),
        Routing(256, 8, "sigmoid", normalize=True, scale=2.5, num_groups=8, top_groups=4),
        Routing(40, 6, "sqrt_softplus"),
    ]
    activations = [Activation(), Activation("swigluoai"), Activation(clamp=3.0, clamp_after=True)]
    for dtype in ("float32", "float16", "bfloat16"):
        for routing in routings:
            for has_bias in (False, True):
                yield native.route_shader(*by_name(routing), dtype, has_bias)
        for activation in activations:
            yield native.activation_shader(*by_name(activation), dtype, dtype, dtype)
        yield native.reduce_shader(dtype, "float32", dtype)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for count, shader in enumerate(shaders(), 1):
            file = Path(folder, f"{count}.metal")
            file.write_text(str(shader))
            subprocess.run([*sys.argv[1:], file], check=True)
    print(f"{count} shaders compiled")
