# The Makefile's targets that build for other systems than this one.
CONDA ?= micromamba
MANYLINUX := build-manylinux
MACHINE := $(shell uname -m)
CONDA_PLATFORM := linux-$(MACHINE:x86_64=64)
# A process must have one OpenMP runtime, and PyTorch brings its own.
REPAIR := --plat manylinux_2_28_$(MACHINE) --only-plat --exclude libgomp.so.1

.PHONY: wheel test-wheel test-macos
test-full: test-wheel test-macos

wheel: $(VENV)/.installed-wheel $(MANYLINUX)/toolchain/.installed build-sources/.unpacked
	rm -rf $(MANYLINUX)/dist dist/moefuse-*
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m build --no-isolation --sdist --wheel \
	  --outdir $(MANYLINUX)/dist -Cbuild-dir=$(MANYLINUX)/library \
	  -Ccmake.define.CMAKE_TOOLCHAIN_FILE="$(CURDIR)/cmake/manylinux.cmake"
	$(PYTHON) -m auditwheel repair $(REPAIR) --wheel-dir dist $(MANYLINUX)/dist/*.whl
	cp $(MANYLINUX)/dist/*.tar.gz dist
	$(PYTHON) -m twine check --strict dist/moefuse-*

test-wheel: wheel $(VENV)/.installed-test
	$(PYTHON) -m pytest tests/install/test_manylinux.py

test-macos: build-tools $(VENV)/.installed-macos build-sources/.unpacked
	ZIG=$$($(PYTHON) -c 'import ziglang; print(*ziglang.__path__)')/zig \
	  cmake --preset macos -DPython_EXECUTABLE="$(PYTHON)" >/dev/null
	cmake --build build-macos --parallel $(JOBS) --target libmoefuse.a \
	  $(addsuffix .dir/Unity/unity_0_cxx.cxx.o,cli/CMakeFiles/moefuse_cli python/CMakeFiles/moefuse_python)

# As it comes, this compiler would have the wheel search its folder on every machine.
$(MANYLINUX)/toolchain/.installed:
	rm -rf $(@D)
	$(CONDA) create --yes --quiet --prefix "$(abspath $(@D))" --override-channels -c conda-forge \
	  gxx_impl_$(CONDA_PLATFORM)=12.4.0 sysroot_$(CONDA_PLATFORM)=2.28
	sed -i 's/-rpath /-rpath-link /' $(@D)/lib/gcc/*/*/specs
	@touch $@

build-sources/.unpacked:
	tools/debian-sources.sh $(@D) fmtlib highway nlohmann-json3 cli11
	@touch $@
