# .python-version names 3.14, which torch-geometric needs. PYENV_VERSION overrides that file.
PYTHON ?= PYENV_VERSION=3.15 python3.15
GRAPHS_PYTHON ?= PYENV_VERSION=3.14 python3.14
BIN := .venv/bin
GRAPHS_BIN := .venv-graphs/bin

# Usage: $(call install,ENVIRONMENT,ARGUMENTS). uv unpacks torch several times faster than pip and
# hard-links it between the environments. It does not read pip's settings, so it is given the index.
install = UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT=300 \
	UV_DEFAULT_INDEX=$${UV_DEFAULT_INDEX:-$${PIP_INDEX_URL:-$$($(1)/bin/pip config get global.index-url 2>/dev/null)}} \
	$(1)/bin/uv pip install --quiet --python $(1)/bin/python $(2)

.PHONY: demo test test-graphs graph-study lint docs benchmark gpu

demo: .venv/.core
	$(BIN)/talweg demo

# One thread per worker: the tests' networks are too small to gain from more.
test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-graphs: .venv-graphs/.dev
	OMP_NUM_THREADS=1 $(GRAPHS_BIN)/python -m pytest -m graphs \
		$$(grep -rl --include='test_*.py' mark.graphs tests)

# For example: make graph-study ARGS="nodes --seeds 3"
graph-study: .venv-graphs/.core
	$(GRAPHS_BIN)/talweg study $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build

# For one part, or other sizes: make benchmark ARGS="curvature --models ResNet"
benchmark: .venv/.dev
	@$(call install,.venv,--no-deps --requirement benchmarks/peers.txt)
	$(BIN)/python -m benchmarks $(ARGS)

# The CUDA tests and GPU benchmarks. It installs nothing: it uses .venv if that exists, and
# otherwise the machine's python3 and torch.
gpu:
	PYTHONPATH=src $(or $(wildcard $(BIN)/python),python3) -m benchmarks.gpu $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

$(GRAPHS_BIN)/uv:
	$(GRAPHS_PYTHON) -m venv .venv-graphs
	$(GRAPHS_BIN)/python -m pip install --quiet uv

.venv/.core: EXTRAS :=
.venv/.dev: EXTRAS := [dev]
.venv-graphs/.core: EXTRAS := [graphs]
.venv-graphs/.dev: EXTRAS := [graphs,dev]

%/.core: pyproject.toml | %/bin/uv
	@echo "Installing talweg$(EXTRAS) in $*"
	@$(call install,$*,--upgrade --editable ".$(EXTRAS)")
	@touch $@

%/.dev: pyproject.toml | %/bin/uv
	@echo "Installing talweg$(EXTRAS) in $*"
	@$(call install,$*,--upgrade --editable ".$(EXTRAS)")
	@touch $@ $*/.core
