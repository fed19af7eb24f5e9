# Each target first builds the pinned environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint install protos pins benchmark

demo: $(READY)
	$(BIN)/uwcql demo

test: lint
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("uwcql needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# After a change to policy.proto.
protos: $(READY)
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos --grpc_python_out=protos uwcql/protos/policy.proto

# After upgrading or adding packages in .venv.
pins:
	(echo "# The development environment, written by \`make pins\`."; $(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//') > constraints.txt

# d3rlpy pins an older Gymnasium, so the peers get their own environment, with the same torch.
.venv-peers/.installed: constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet d3rlpy==2.8.1 torchrl==0.15.0 tensordict==0.15.7 $$(grep '^torch==' constraints.txt)
	touch $@

benchmark: $(READY) .venv-peers/.installed
	$(BIN)/python benchmarks/training_speed.py --peers-python .venv-peers/bin/python
