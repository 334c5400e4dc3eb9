# Each target installs what it needs: system packages with apt, and the rest into $(VENV).
VENV ?= .venv
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)

export PATH := $(abspath $(VENV))/bin:$(PATH)
PYTHON := $(abspath $(VENV))/bin/python
PIP_INSTALL := $(PYTHON) -m pip install --quiet --no-compile --disable-pip-version-check
# pip compiles nothing, so without this each of the tests' processes would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES := g++ git ca-certificates ccache ninja-build python3-venv libcli11-dev \
  libfmt-dev libgmock-dev libgtest-dev libhwy-dev nlohmann-json3-dev
# The Metal emulator compiles shaders with it.
TEST_PACKAGES := clang
SANITIZE_PACKAGES := clang libclang-rt-dev libomp-dev llvm
# Each release of clang-format lays code out a little differently.
LINT_PACKAGES := clang-format-14 clang-tidy libomp-dev

# The wheel's test builds the library again in another folder, which then costs seconds.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CCACHE_BASEDIR ?= $(CURDIR)
# Debian 12's sanitisers crash at start where the kernel spreads addresses widely.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

SOURCE_FOLDERS := $(wildcard bench cli examples include integrations python src tests)
sources = $(shell find $(SOURCE_FOLDERS) -type f -name '*.$(1)')
CXX_FILES = $(foreach suffix,h cpp cuh cu metal,$(call sources,$(suffix)))
TIDY_OPTIONS := -quiet -extra-arg=-fno-caret-diagnostics
# Every source but the kernels' embedded text.
NOT_GENERATED := ^(?!.*/build-lint/src/)

# Runs a command with the built package and PyPI's NVRTC. Naming the library makes the tests that
# compile kernels fail, and not skip, if it cannot be loaded.
FIND_NVRTC := import os, moefuse; print(os.environ["MOEFUSE_NVRTC"])
RUN := nvrtc=$$(PYTHONPATH=python $(PYTHON) -c '$(FIND_NVRTC)') && MOEFUSE_NVRTC=$$nvrtc \
  MOEFUSE_COMMAND="$(CURDIR)/build/moefuse" PYTHONPATH="$(CURDIR)/build/python"

.PHONY: build demo test test-full test-emulated test-neon test-avx512 sanitize record-fusions \
  bench-gpu lint lint-cpp lint-python format configure build-tools build-packages check-tools
.NOTPARALLEL:

build: configure
	cmake --build --preset dev --parallel $(JOBS)

demo: configure
	cmake --build --preset dev --parallel $(JOBS) --target moefuse_cli
	@$(RUN) build/moefuse bench qwen3-30b --tokens 8
	@$(RUN) build/moefuse check qwen3-30b --tokens 8

test: CTEST_OPTIONS := --preset dev --parallel $(JOBS)
test: PYTEST_OPTIONS := -m "not full"
# Beside other work, spinning threads take the cores from those that they wait for.
test: export OMP_WAIT_POLICY := passive
test-full: CTEST_OPTIONS := --preset full
test-full: SANITIZE_PRESET := sanitize-full
test test-full: build $(VENV)/.installed-test
	@tools/apt-install.sh $(TEST_PACKAGES)
	$(RUN) $(FIXED_ADDRESSES) ctest $(CTEST_OPTIONS)
	$(RUN) $(PYTHON) -m pytest $(PYTEST_OPTIONS)

test-full: sanitize test-llama test-emulated test-neon test-avx512

# The GPU tests that are small enough to run on the host, with no GPU.
EMULATOR := $(CURDIR)/build/tests/cuda/emulator
test-emulated: build $(VENV)/.installed-test
	export LD_LIBRARY_PATH="$(EMULATOR)" MOEFUSE_NVRTC="$(EMULATOR)/libcuda.so.1" \
	  MOEFUSE_CACHE_DIR="$(EMULATOR)/cache" MOEFUSE_COMMAND="$(CURDIR)/build/moefuse" \
	  MOEFUSE_REQUIRE_GPU=1 && \
	build/tests/numerics/numerics_tests --gtest_filter='GpuOptionsTest.*:GpuTilingTest.*' && \
	build/tests/distributed/distributed_tests --gtest_filter='PeersTest.Layers*' && \
	$(PYTHON) -m pytest -k cuda tests/cli/test_run_command.py tests/cli/test_layers_with_extras.py

QEMU := qemu-aarch64 -L /usr/aarch64-linux-gnu
# Emulation is about 100 times slower, and the other suites reach every kernel.
TOO_LARGE_FOR_QEMU := CpuChunks.*:MemoryTest.*:OptionsTest.*:RandomLayerTest.*:SameBitsTest.*
test-neon: build-tools
	@tools/apt-install.sh g++-aarch64-linux-gnu qemu-user
	test -d build-neon/libraries/usr || tools/arm64-libraries.sh build-neon/libraries \
	  libfmt-dev libfmt9 libgmock-dev libgtest-dev libhwy-dev libhwy1
	cmake --preset neon >/dev/null
	cmake --build build-neon --parallel $(JOBS) --target gguf_tests numerics_tests
	$(QEMU) build-neon/tests/gguf/gguf_tests --gtest_brief=1
	$(QEMU) build-neon/tests/numerics/numerics_tests --gtest_brief=1 \
	  --gtest_filter='-*cuda*:Full*:*/Full*:$(TOO_LARGE_FOR_QEMU)'

test-avx512: build
	@tools/apt-install.sh bochs bochs-term bochsbios busybox-static cpio isolinux syslinux-common \
	  vgabios xorriso
	tools/run-with-avx512.sh build-avx512 build/tests/numerics/numerics_tests --gtest_brief=1 \
	  --gtest_filter='InstructionSetTest*:*/InstructionSetTest*:CpuNibbles*'
	tools/run-with-avx512.sh build-avx512 build/tests/gguf/gguf_tests --gtest_brief=1 \
	  --gtest_filter='*.Sums*:*.IsAccurate*'

SANITIZE_PRESET := sanitize
sanitize: build-tools
	@tools/apt-install.sh $(SANITIZE_PACKAGES)
	cmake --preset sanitize >/dev/null
	cmake --build --preset $(SANITIZE_PRESET) --parallel $(JOBS)
	$(FIXED_ADDRESSES) ctest --preset $(SANITIZE_PRESET) --parallel $(JOBS)

record-fusions: build $(VENV)/.installed-test
	$(RUN) $(PYTHON) tests/python/fusion_table.py

bench-gpu: configure $(VENV)/.installed-bench
	cmake --build --preset dev --parallel $(JOBS) --target moefuse_package
	$(RUN) $(PYTHON) bench/gpu/run.py

lint: lint-cpp lint-python

lint-cpp: build-tools
	@tools/apt-install.sh $(LINT_PACKAGES)
	@echo clang-format
	@clang-format-14 --dry-run --Werror $(CXX_FILES)
	cmake --preset lint -DPython_EXECUTABLE="$(PYTHON)" >/dev/null
	run-clang-tidy -p build-lint -j $(JOBS) $(TIDY_OPTIONS) '$(NOT_GENERATED)'
	clang-tidy $(TIDY_OPTIONS) $(wildcard examples/*.cpp) -- -std=c++20 -Iinclude

lint-python: $(VENV)/.installed-lint
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy $(wildcard python bench examples)

format: $(VENV)/.installed-lint
	@tools/apt-install.sh $(LINT_PACKAGES)
	@clang-format-14 -i $(CXX_FILES)
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format

configure: build-tools
	cmake --preset dev -U 'MOEFUSE_LLAMA_*' -DPython_EXECUTABLE="$(PYTHON)" >/dev/null

include bench/vllm/targets.mk
include cmake/targets.mk
include integrations/llama.cpp/targets.mk
include tests/engines/sglang/targets.mk
include tests/engines/targets.mk
include tests/python/versions.mk
include tests/release/targets.mk
include tests/writers/targets.mk

build-packages:
	@tools/apt-install.sh $(BUILD_PACKAGES)

build-tools: $(VENV)/.installed-build
	@cmake --list-presets >/dev/null 2>&1 || $(PIP_INSTALL) 'cmake>=3.24'

# Two runs of apt cannot overlap, so checks that run side by side need this first.
check-tools: build-tools
	@tools/apt-install.sh $(sort $(TEST_PACKAGES) $(SANITIZE_PACKAGES) $(LINT_PACKAGES))

# One dependency group of pyproject.toml, which pip reads from 25.1 on.
$(VENV)/.installed-%: pyproject.toml | build-packages
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PIP_INSTALL) 'pip>=25.1'
	$(PIP_INSTALL) --group $*
	@touch $@
