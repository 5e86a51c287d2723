PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/.installed
SIMD := $(CURDIR)/.venv/pillow-simd

.PHONY: demo test test-slow test-gpu test-install lint install pillow-simd test-pillow-simd peers

demo: install
	$(BIN)/ppa demo

test: install
	$(BIN)/python -m pytest -m "not slow" --numprocesses auto --maxprocesses 4 --dist loadfile

# These slow tests have no time budget, so they can share the cores.
PARALLEL := tests/pytorch/from_torch/test_differential.py tests/pytorch/test_ranks_and_epochs.py tests/sources

test-slow: install
	$(BIN)/python -m pytest -m slow --numprocesses auto --maxprocesses 4 $(PARALLEL)
	$(BIN)/python -m pytest -m slow $(PARALLEL:%=--ignore %)

# Without a CUDA GPU these skip, and say so.
test-gpu: install
	$(BIN)/python -m pytest tests/gpu

# A stranger's install: from a wheel and from a git URL, with no extras and no compiler.
test-install:
	$(PYTHON) tests/install.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It needs a compiler, AVX2, and the headers of libjpeg and zlib.
pillow-simd: install
	test -d "$(SIMD)/PIL" || CC="cc -mavx2" $(BIN)/python -m pip install --quiet --no-deps --target "$(SIMD)" pillow-simd

test-pillow-simd: pillow-simd
	PYTHONPATH="$(SIMD)" $(BIN)/python -c 'import PIL; assert ".post" in PIL.__version__'
	PYTHONPATH="$(SIMD)" $(BIN)/python -m pytest tests/ops/test_image_ops.py tests/ops/kernels/test_kernels.py

# The benchmarks' environment: .venv's packages, and the peers on top. FFCV needs the headers of
# OpenCV and TurboJPEG.
peers: pillow-simd
	$(PYTHON) -m venv .peers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > "$$(.peers/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	.peers/bin/python -m pip install --quiet ffcv litdata nvidia-dali-cuda130

# The stamp records what the environment was made from and where: a moved one is stale too.
install:
	@wanted="$$(pwd) $$(cksum < pyproject.toml)"; \
	if [ "$$(cat $(STAMP) 2>/dev/null)" != "$$wanted" ] || ! $(BIN)/python -c '' 2>/dev/null; then \
	  $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("ppa needs Python 3.11 or newer. Name one: make PYTHON=python3.12")' && \
	  echo "Setting up .venv; PyTorch makes this take a few minutes." && \
	  $(PYTHON) -m venv .venv && \
	  $(BIN)/python -m pip install --quiet --editable '.[all]' && \
	  echo "$$wanted" > $(STAMP); \
	fi
