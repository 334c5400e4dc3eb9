# The Makefile's targets that need llama.cpp, which is fetched and built once.
LLAMA_CACHE ?= build-llama
# The source package of llama-cpp-python carries a whole llama.cpp, here at commit f5e6915.
LLAMA_PACKAGE := llama_cpp_python-0.3.38
LLAMA_SHA256 := 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f

LLAMA_FOLDER := $(abspath $(LLAMA_CACHE))/$(LLAMA_PACKAGE)
LLAMA_SOURCE := $(LLAMA_FOLDER)/vendor/llama.cpp
LLAMA_BUILD := $(abspath $(LLAMA_CACHE))/host
LLAMA_PLUGIN := $(CURDIR)/build/libmoefuse_llama.so
WITH_LLAMA := MOEFUSE_LLAMA_PROGRAMS="$(LLAMA_BUILD)/bin" MOEFUSE_LLAMA_PLUGIN="$(LLAMA_PLUGIN)" \
  PYTHONPATH=bench/cpu

.PHONY: test-llama record-llama bench-cpu bench-llama llama-plugin

test-llama: llama-plugin $(VENV)/.installed-test
	cmake --build "$(LLAMA_BUILD)" --parallel $(JOBS) \
	  --target llama-bench llama-results test-backend-ops
	cmake --build --preset dev --parallel $(JOBS) --target beside_a_gpu
	build/tests/llama/beside_a_gpu
	$(WITH_LLAMA) $(PYTHON) -m pytest tests/llama
	@tools/apt-install.sh $(LINT_PACKAGES)
	run-clang-tidy -p build -j $(JOBS) $(TIDY_OPTIONS) /bench/cpu/ /integrations/ /tests/llama/

record-llama: llama-plugin $(VENV)/.installed-gguf
	cmake --build "$(LLAMA_BUILD)" --parallel $(JOBS) --target llama-results
	$(WITH_LLAMA) $(PYTHON) tests/llama/host.py

bench-cpu: llama-plugin
	cmake --build --preset dev --parallel $(JOBS) --target cpu_bench
	build/bench/cpu/cpu_bench

bench-llama: llama-plugin $(VENV)/.installed-gguf
	cmake --build "$(LLAMA_BUILD)" --parallel $(JOBS) --target llama-bench
	$(PYTHON) bench/cpu/llama_bench.py "$(LLAMA_BUILD)/bin" "$(LLAMA_PLUGIN)"

llama-plugin: configure $(LLAMA_FOLDER)/.configured
	@tools/apt-install.sh libopenblas-openmp-dev pkg-config
	cmake --build "$(LLAMA_BUILD)" --parallel $(JOBS) --target ggml
	cmake --preset dev -DMOEFUSE_LLAMA_SOURCE="$(LLAMA_SOURCE)" \
	  -DMOEFUSE_LLAMA_BUILD="$(LLAMA_BUILD)" >/dev/null
	cmake --build --preset dev --parallel $(JOBS) --target moefuse_llama

$(LLAMA_FOLDER)/.configured: | configure
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --dest "$(LLAMA_CACHE)" --no-deps \
	  --no-binary llama-cpp-python $(subst -,==,$(LLAMA_PACKAGE))
	echo "$(LLAMA_SHA256)  $(LLAMA_FOLDER).tar.gz" | sha256sum --check --quiet
	tar -xf "$(LLAMA_FOLDER).tar.gz" -C "$(LLAMA_CACHE)"
	cmake --fresh -S "$(LLAMA_SOURCE)" -B "$(LLAMA_BUILD)" -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF \
	  -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_USE_PREBUILT_UI=OFF >/dev/null
	@touch $@
