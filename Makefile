PYTHON ?= python3
CUDA ?= 13
# PyPI's builds of PyTorch are for CUDA 13 from 2.11 on, and would replace CUDA 12's packages.
TORCH_FOR_CUDA12 := torch<2.11
TORCH_FOR_CUDA13 := torch>=2.11
BIN := .venv/bin
KERNEL_TESTS ?= $(addprefix tests/,elementwise reducing moving making sliding sequences products fused sparse_tensors \
	mathematics compiling every_op/test_graphs.py training/test_optim.py core/test_autograd.py core/test_seam.py)

.PHONY: demo test lint stubs reference pin benchmark hosts libraries gpu package sanitize build compiled clean

# To be quick, a first demo builds kernels for this processor alone, which any other target completes. It also leaves
# Python to write bytecode for what it imports, where pip would write it for every file.
demo: export MICROTORCH_BUILD := native
demo: export PIP_COMPILE := false
demo: export PYTHONDONTWRITEBYTECODE :=
demo:  ## train on scikit-learn's digits
	@$(MAKE) --no-print-directory --jobs 2 compiled .venv/.examples
	$(BIN)/python examples/train_mlp.py

test: build .venv/.test .venv/.examples  ## needs neither PyTorch nor a GPU, and uses each where it is present
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: build .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $(shell find microtorch -name "*.pyx" -o -name "*.pxd")
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: build .venv/.lint  ## after adding a method to Tensor
	$(BIN)/python tools/write_method_stub.py

reference: build .venv/.test  ## after changing a docstring
	$(BIN)/python tools/write_reference.py

pin: build .venv/.test  ## after adding a public name or argument, which then stays for good
	$(BIN)/python tools/write_reference.py --pin

benchmark: build .venv/.benchmarks  ## ROWS="gemm train/mlp" picks rows
	$(BIN)/python benchmarks/run.py $(ROWS)

libraries: build .venv/.examples  ## other libraries' tasks on PyTorch and on us, into docs/performance.md; ROWS="timm" picks some
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/pip install --quiet torch
	$(BIN)/python benchmarks/libraries/run.py --rounds 2 --write $(ROWS)

hosts: build .venv/.mpi  ## data-parallel training across two network namespaces; needs root, and iproute2
	$(BIN)/python benchmarks/hosts.py

gpu: build .venv/.test .venv/.examples .venv/.cuda$(CUDA)  ## the tests that need a GPU, then its benchmark; CUDA=12 for CUDA 12
	$(BIN)/python -c "import microtorch; print(microtorch.cuda.get_device_name())"
	$(BIN)/python -c "import torch; assert torch.version.cuda" 2>/dev/null || $(BIN)/pip install --quiet --upgrade "$(TORCH_FOR_CUDA$(CUDA))"
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python examples/train_mlp.py --device cuda
	$(BIN)/python benchmarks/gpu.py $(ROWS)

package: build .venv/.package  ## an sdist and its manylinux wheel in dist/, tried in a clean environment
	$(BIN)/python tools/check_package.py

sanitize: .venv/.test .venv/.examples  ## the tests of kernels and replays under GCC's AddressSanitizer and UBSan, on a build of their own
	CC=gcc CFLAGS="-Og -g1 -fsanitize=address,undefined" $(BIN)/python setup.py --quiet build --build-lib build/sanitized
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
	PYTHONMALLOC=malloc PYTHONSAFEPATH=1 PYTHONPATH=build/sanitized $(BIN)/python -m pytest --capture=sys \
		-k "not (many_blocks or two_to_the_31 or million or example or keeps_the_accuracy or hold_the_instruction)" $(KERNEL_TESTS)

build: compiled .venv/.installed

compiled: .venv/.tools  ## compiles only what has changed
	$(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build dist out .venv *.egg-info $(shell find microtorch -name "*.so")

.venv/.tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "setuptools>=77" "Cython>=3.1" "numpy>=2.1"
	touch $@

# Installing leaves the compiling to `compiled`, so that the two can run side by side.
INSTALL = MICROTORCH_BUILD=none $(BIN)/pip install --quiet --no-build-isolation --editable

.venv/.installed: .venv/.tools
	$(INSTALL) .
	touch $@

.venv/.%: .venv/.tools
	$(INSTALL) ".[$*]"
	touch $@ .venv/.installed
