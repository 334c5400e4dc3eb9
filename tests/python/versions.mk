# The tests that face PyTorch, on the oldest and the newest releases. Each folder holds only what
# differs from $(VENV), and goes before it on the path. Delete one to install it anew.
VERSIONS := $(CURDIR)/build-versions
OLDEST_PYTORCH = $(shell sed -n 's/^OLDEST_PYTORCH = "\(.*\)"/\1/p' python/moefuse/_torch/__init__.py)
VERSION_TESTS := $(addprefix tests/python/test_,$(addsuffix .py,operator gradients nn compile \
  compile_models shortcut borrowing patch families experts_implementation triton_mxfp4 \
  patched_modules patched_graphs router_hooks routes training random_operations eager_calls \
  serving_arguments))

.PHONY: test-versions test-oldest test-newest
test-full: test-versions
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: build $(VERSIONS)/%/.installed
	PYTHONPATH="$(CURDIR)/build/python:$(VERSIONS)/$*" $(PYTHON) -m pytest -m "not full" $(VERSION_TESTS)

$(VERSIONS)/oldest/.installed: PACKAGES = 'torch==$(OLDEST_PYTORCH)'
$(VERSIONS)/newest/.installed: PACKAGES = torch transformers
$(VERSIONS)/%/.installed: | $(VENV)/.installed-test
	rm -rf "$(@D)"
	$(PIP_INSTALL) --target "$(@D)" $(PACKAGES)
	@touch "$@"
