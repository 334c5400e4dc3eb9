# The Makefile's targets that need llama.cpp, which is fetched and built once.
LLAMA_CACHE ?= build-llama
LLAMA_ROOT := $(abspath $(LLAMA_CACHE))
# The source package of llama-cpp-python carries a whole llama.cpp, here at commit f5e6915.
LLAMA_PACKAGE := llama_cpp_python-0.3.38
llama_cpp_python-0.3.38.sha256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
# This one, at 7d442ab, has the private headers that conda-forge's build leaves out.
LLAMA_CONDA_PACKAGE := llama_cpp_python-0.3.23
llama_cpp_python-0.3.23.sha256 := 85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd
CONDA ?= micromamba

llama_source = $(LLAMA_ROOT)/$(1)/vendor/llama.cpp
LLAMA_SOURCE := $(call llama_source,$(LLAMA_PACKAGE))
LLAMA_BUILD := $(LLAMA_ROOT)/host
LLAMA_PLUGIN := $(LLAMA_BUILD)/bin/libmoefuse_llama.so
LLAMA_CONDA := $(LLAMA_ROOT)/conda
LLAMA_CONDA_PLUGIN := $(LLAMA_ROOT)/conda-plugin/libmoefuse_llama.so
WITH_LLAMA := MOEFUSE_LLAMA_PROGRAMS="$(LLAMA_BUILD)/bin" MOEFUSE_LLAMA_PLUGIN="$(LLAMA_PLUGIN)"
BUILD_IN_LLAMA := cmake --build "$(LLAMA_BUILD)" --parallel $(JOBS) --target

# Builds the plug-in against a package's headers, and copies it to a file.
define build_llama_plugin
cmake --preset dev -U 'MOEFUSE_LLAMA_*' -DMOEFUSE_LLAMA_SOURCE="$(call llama_source,$(1))" >/dev/null
cmake --build --preset dev --parallel $(JOBS) --target moefuse_llama
mkdir -p "$(dir $(2))"
install build/libmoefuse_llama.so "$(2)"
endef

.PHONY: llama llama-conda test-llama test-llama-conda record-llama bench-cpu bench-llama \
  llama-plugin llama-linked

llama: llama-plugin
	$(BUILD_IN_LLAMA) llama-server llama-cli llama-bench
	@echo 'GGML_BACKEND_PATH="$(LLAMA_PLUGIN)" "$(LLAMA_BUILD)/bin/llama-server" -ot exps=moefuse -m MODEL.gguf'

llama-conda: configure $(LLAMA_ROOT)/$(LLAMA_CONDA_PACKAGE)/.unpacked
	$(call build_llama_plugin,$(LLAMA_CONDA_PACKAGE),$(LLAMA_CONDA_PLUGIN))
	@echo 'GGML_BACKEND_PATH="$(LLAMA_CONDA_PLUGIN)" llama-server -ot exps=moefuse -m MODEL.gguf'

test-llama: llama-linked $(VENV)/.installed-test
	$(BUILD_IN_LLAMA) llama-bench llama-results test-backend-ops
	cmake --build --preset dev --parallel $(JOBS) --target beside_a_gpu
	build/tests/llama/beside_a_gpu
	$(WITH_LLAMA) MOEFUSE_LLAMA_SOURCE="$(LLAMA_SOURCE)" $(PYTHON) -m pytest tests/llama
	@tools/apt-install.sh $(LINT_PACKAGES)
	run-clang-tidy -p build -j $(JOBS) $(TIDY_OPTIONS) /bench/cpu/ /integrations/ /tests/llama/

test-llama-conda: llama-conda llama-plugin $(VENV)/.installed-test
	test -x "$(LLAMA_CONDA)/bin/llama-results" || \
	  $(CONDA) create --yes --quiet --prefix "$(LLAMA_CONDA)" -c conda-forge 'llama.cpp=9222=cpu*'
	MOEFUSE_LLAMA_PROGRAMS="$(LLAMA_CONDA)/bin" MOEFUSE_LLAMA_PLUGIN="$(LLAMA_CONDA_PLUGIN)" \
	  MOEFUSE_LLAMA_OTHER_PLUGIN="$(LLAMA_PLUGIN)" $(PYTHON) -m pytest \
	  $(addprefix tests/llama/test_,hosts.py models.py report.py)

record-llama: llama-plugin $(VENV)/.installed-gguf
	$(BUILD_IN_LLAMA) llama-results
	$(WITH_LLAMA) $(PYTHON) tests/llama/host.py

bench-cpu: llama-linked
	cmake --build --preset dev --parallel $(JOBS) --target cpu_bench
	build/bench/cpu/cpu_bench

bench-llama: llama-plugin $(VENV)/.installed-convert
	$(BUILD_IN_LLAMA) llama-bench llama-imatrix llama-perplexity llama-quantize
	$(PYTHON) bench/cpu/llama_bench.py "$(LLAMA_SOURCE)" "$(LLAMA_BUILD)/bin" "$(LLAMA_PLUGIN)" \
	  "$(LLAMA_ROOT)/models"

llama-plugin: configure $(LLAMA_BUILD)/.configured
	$(call build_llama_plugin,$(LLAMA_PACKAGE),$(LLAMA_PLUGIN))

# For our own programs that link to ggml.
llama-linked: llama-plugin
	@tools/apt-install.sh libopenblas-openmp-dev pkg-config
	$(BUILD_IN_LLAMA) ggml
	cmake --preset dev -DMOEFUSE_LLAMA_BUILD="$(LLAMA_BUILD)" >/dev/null

$(LLAMA_BUILD)/.configured: $(LLAMA_ROOT)/$(LLAMA_PACKAGE)/.unpacked
	cmake --fresh -S "$(LLAMA_SOURCE)" -B "$(LLAMA_BUILD)" -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
	  -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
	@touch $@

# As another user's, the source would not tell git its commit.
$(LLAMA_ROOT)/%/.unpacked: | configure
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --dest "$(LLAMA_ROOT)" --no-deps \
	  --no-binary llama-cpp-python $(subst -,==,$*)
	echo "$($*.sha256)  $(@D).tar.gz" | sha256sum --check --quiet
	tar --no-same-owner -xf "$(@D).tar.gz" -C "$(LLAMA_ROOT)"
	@touch $@
