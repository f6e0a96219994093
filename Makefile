PYTHON ?= python3
CUDA ?= 13
BIN := .venv/bin

.PHONY: demo test lint stubs benchmark gpu build clean

demo: build .venv/.examples  ## train on scikit-learn's digits
	$(BIN)/python examples/train_mlp.py

test: build .venv/.test .venv/.examples  ## needs neither PyTorch nor a GPU, and uses each where it is present
	$(BIN)/python -m pytest

lint: build .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(wildcard microtorch/*/*.pyx microtorch/*/*.pxd)
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: build .venv/.lint  ## after adding a method to Tensor
	$(BIN)/python tools/write_method_stub.py

benchmark: build .venv/.benchmarks  ## ROWS="gemm train/mlp" picks rows
	$(BIN)/python benchmarks/run.py $(ROWS)

gpu: build .venv/.test .venv/.examples .venv/.cuda$(CUDA)  ## the tests that need a GPU, then its benchmark; CUDA=12 for CUDA 12
	$(BIN)/python -c "import microtorch; print(microtorch.cuda.get_device_name())"
	$(BIN)/python -c "import torch; assert torch.version.cuda" 2>/dev/null || $(BIN)/pip install --quiet --upgrade torch
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python examples/train_mlp.py --device cuda
	$(BIN)/python benchmarks/gpu.py $(ROWS)

build: .venv/.installed  ## compiles only what has changed
	$(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build out .venv *.egg-info $(wildcard microtorch/*/*.so)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "setuptools>=77" "Cython>=3.1" "numpy>=2.1"
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

.venv/.%: .venv/.installed
	$(BIN)/pip install --quiet --no-build-isolation --editable ".[$*]"
	touch $@
