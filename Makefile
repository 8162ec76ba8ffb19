PYTHON ?= python3
BIN := .venv/bin
# Outside the checkout: it is 8 GB, and with torch_xla installed Accelerate always picks XLA.
XLA_VENV ?= $(HOME)/.cache/evenstep/xla-venv

.PHONY: install train test test-answers test-xla lint docs

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[test,lint]"
	touch $@

train: install  # make train ARGS="--config recipes/chat.yaml"
	$(BIN)/accelerate launch train.py $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-answers: install
	$(BIN)/pytest -m answers tests/test_answers.py $(ARGS)

$(XLA_VENV)/installed: pyproject.toml constraints-xla.txt
	$(PYTHON) -m venv $(XLA_VENV)
	$(XLA_VENV)/bin/pip install --quiet -c constraints-xla.txt torch_xla -e ".[test]"
	touch $@

# Never PJRT_DEVICE=TPU off a TPU: torch_xla would ask the cloud's metadata address for one.
test-xla: $(XLA_VENV)/installed
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 PYTHONPATH=$(CURDIR)/src $(XLA_VENV)/bin/pytest -n 2 \
		tests/xla tests/test_flags.py tests/fast tests/distributed/test_fsdp.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python docs/make_flags.py
