# Each target first builds the pinned environment that it needs, in .venv.
PYTHON ?= python$(shell cat .python-version)
# MLServer and Triton's Python package do not run on it.
SERVING_PEERS_PYTHON ?= python3.11
VENV ?= .venv
POLICY ?= policy.onnx
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test test-install lint install protos pins benchmark benchmark-serving

demo: $(READY)
	$(BIN)/uwcql demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not install"

# Builds the package and installs it into clean environments, which needs a package index.
test-install: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m install

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# After a change to a .proto file.
protos: $(READY)
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos protos/uwcql/protos/*.proto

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

# Each of these peers pins other versions than we and the other do.
.venv-mlserver/.installed: PEER = mlserver==1.7.1 'uvloop<0.22'
.venv-triton/.installed: PEER = nvidia-pytriton==0.7.0
.venv-mlserver/.installed .venv-triton/.installed: constraints.txt
	$(SERVING_PEERS_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade pip  # older ones cannot resolve MLServer
	$(@D)/bin/python -m pip install --quiet $(PEER) $$(grep '^onnxruntime==' constraints.txt)
	touch $@

benchmark-serving: $(READY) .venv-mlserver/.installed .venv-triton/.installed
	$(BIN)/python benchmarks/serving/compare.py $(POLICY) --mlserver .venv-mlserver --triton .venv-triton
