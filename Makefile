PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTO_VENV := .venv-protos
STUBS ?= client

.PHONY: install demo test test-slow test-gpu lint protos check-protos

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/enginehouse run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue? Answer in three sentences."

test: install
	$(BIN)/pytest -m 'not slow'

test-slow: install
	$(BIN)/pytest -m slow

test-gpu: install
	$(BIN)/pytest -m gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# Stubs from this old generator run on every protobuf from 4.25 on. It needs an environment of its own.
$(PROTO_VENV)/.installed:
	$(PYTHON) -m venv $(PROTO_VENV)
	$(PROTO_VENV)/bin/pip install grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
	touch $@

protos: $(PROTO_VENV)/.installed
	PATH="$(CURDIR)/$(PROTO_VENV)/bin:$$PATH" python -m grpc_tools.protoc -I protos \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) \
		$$(find protos -name '*.proto')

check-protos:
	fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) protos STUBS="$$fresh" && \
		diff -r -x __pycache__ -x __init__.py "$$fresh/enginehouse/v1" client/enginehouse/v1
