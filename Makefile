PYTHON ?= python3
BIN := .venv/bin
# Outside the checkout: it is 8 GB, and with torch_xla installed Accelerate always picks XLA.
XLA_VENV ?= $(HOME)/.cache/evenstep/xla-venv
XLA_NEWEST := $(XLA_VENV)-newest

.PHONY: install install-xla train test test-all test-answers test-gpu test-xla lint docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@

train: install  # make train ARGS="--config recipes/chat.yaml"
	$(BIN)/accelerate launch train.py $(ARGS)

# Yours: the tests that lie directly in tests/.
test: install
	$(BIN)/pytest -n 2 tests --ignore tests/engine --ignore tests/upstream $(ARGS)

# What only the engine's tests need: bitsandbytes for QLoRA, and TRL to compare DPO with.
.venv/extras: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[qlora,benchmark]"
	touch $@

# In the order of their names. Otherwise the files with a few long tests would come last, on one core.
test-all: .venv/extras
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-answers: install
	$(BIN)/pytest -m answers tests/engine/test_answers.py $(ARGS)

# It installs nothing: it takes .venv if that exists, and otherwise the Python that is at hand.
ON ?= cuda
test-gpu:
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTHON) tests/engine/gpu/run.py --on $(ON) $(ARGS)

$(XLA_VENV)/installed: pyproject.toml constraints-xla.txt
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet -c constraints-xla.txt torch_xla -e ".[test]"
	touch $@

# The libraries of constraints.txt, over the torch and torch_xla of the environment above.
$(XLA_NEWEST)/installed: $(XLA_VENV)/installed constraints.txt
	$(PYTHON) -m venv $(XLA_NEWEST)
	echo $(XLA_VENV)/lib/python*/site-packages > $$(echo $(XLA_NEWEST)/lib/python*/site-packages)/xla.pth
	grep -v '^torch==' constraints.txt > $(XLA_NEWEST)/constraints.txt
	$(XLA_NEWEST)/bin/pip install --quiet -c $(XLA_NEWEST)/constraints.txt -e ".[test]"
	touch $@

install-xla: $(XLA_NEWEST)/installed

# Never PJRT_DEVICE=TPU off a TPU: torch_xla would ask the cloud's metadata address for one.
ON_XLA := PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 PYTHONPATH=$(CURDIR)/src
# The tests spend their time compiling, so ask for less optimization.
ON_XLA += XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
test-xla: install-xla
	$(ON_XLA) $(XLA_VENV)/bin/python -m pytest -n 2 --dist worksteal \
		tests/engine/xla tests/engine/test_flags.py tests/engine/fast tests/engine/distributed/test_fsdp.py \
		tests/engine/tasks/test_generating.py \
		tests/engine/tasks/test_saved_models.py::test_an_adapter_keeps_batch_norms_statistics $(ARGS)
	$(ON_XLA) $(XLA_NEWEST)/bin/python -m pytest -n 2 tests/engine/xla -k "every_task or default_job" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/make_flags.py
