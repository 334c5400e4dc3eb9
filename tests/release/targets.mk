.PHONY: test-release
test-full: test-release

# The release's tests of the llama.cpp plug-in need these programs.
test-release: build llama-plugin $(VENV)/.installed-test
	@tools/apt-install.sh $(TEST_PACKAGES)
	$(BUILD_IN_LLAMA) llama-bench llama-results test-backend-ops
	$(RUN) $(WITH_LLAMA) $(PYTHON) -m pytest tests/release
