"""The wheel that `make wheel` leaves in dist/. `make test-wheel` runs this file."""

import re
import sysconfig

import pytest

from environments import (
    ROOT,
    assert_keeps_its_libraries_to_itself,
    assert_runs_a_layer,
    binaries,
    install,
    library_names,
    run,
)

SYSTEM_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|rt))\.so\.\d")
LOADED = """
assert y.shape == x.shape and y.isfinite().all() and y.any()
import sys
assert moefuse.__file__.startswith(sys.prefix)
print(*{line.split()[-1] for line in open("/proc/self/maps")})
"""


@pytest.fixture
def programs(tmp_path):
    (wheel,) = ROOT.glob("dist/moefuse-*-py3-none-manylinux_2_28_*.whl")
    return install(tmp_path, "--only-binary=:all:", wheel, "numpy", PATH=tmp_path)


def test_it_runs_from_numpy_and_needs_only_libgomp(tmp_path, programs):
    assert_runs_a_layer(tmp_path, programs)
    assert_keeps_its_libraries_to_itself(programs)
    assert [binary.name for binary in binaries(programs)] == ["moefuse", "moefuse_python.so"]
    for binary in binaries(programs):
        others = {name for name in library_names(binary) if not SYSTEM_LIBRARIES.fullmatch(name)}
        assert others == {"libgomp.so.1"}
        # A path from the machine that built it would be searched on the user's.
        paths = re.findall(r"path: \[(.*)\]", run(tmp_path, "readelf", "--dynamic", binary))
        assert set(paths) <= {"$ORIGIN"}
    licences = programs.parent.glob("lib/*/site-packages/moefuse-*/licenses/*/LICENSE*")
    assert {file.parent.name for file in licences} == {"cli11", "fmt", "hwy", "nlohmann_json"}


def test_the_readmes_example_has_one_of_each_runtime(tmp_path, programs):
    # Lends PyTorch, which is gigabytes, behind all that the environment has itself.
    (packages,) = programs.parent.glob("lib/*/site-packages")
    (packages / "pytorch.pth").write_text(sysconfig.get_path("platlib"))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    (example,) = (code for code in examples if "Layer.from_pretrained" in code)
    loaded = run(tmp_path, programs / "python", "-c", example + LOADED, PATH=programs).split()
    for library in ("/libgomp", "/libtvm_ffi.so"):
        assert sum(library in path for path in loaded) == 1, loaded
