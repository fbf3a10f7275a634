# The first Python of 3.11 or later. Override it with `make PYTHON=...`.
PYTHON := $(shell for name in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c 'import tomllib' 2>/dev/null && echo $$name && break; done)
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
BIN := .venv/bin

.PHONY: demo test test-quick lint schemas pins

demo: .venv/installed
	rm -rf .demo
	$(BIN)/referee init .demo --repository .demo >/dev/null
	$(BIN)/referee run .demo --quick --submission fixtures/submissions/faster

# Three processes keep two cores busy, since many tests wait on a worker.
test: lint .tools
	$(BIN)/python -m compileall -q harness  # or each of many starts may compile it anew
	$(BIN)/pytest --numprocesses 3 --dist loadgroup

test-quick: lint
	$(BIN)/python -m compileall -q harness
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m quick

lint: types-linux types-darwin
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

types-%: .venv/installed-dev
	$(BIN)/mypy --platform $* --cache-dir .mypy_cache/$*

schemas: .venv/installed
	$(BIN)/python -m mlx_referee.formats.schemas

# The versions that the actions install. Needs uv.
PIN := uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
pins:
	$(PIN) pyproject.toml --no-emit-package pip --output-file actions/requirements-full.txt
	$(PIN) actions/light.in --constraint actions/requirements-full.txt \
		--output-file actions/requirements-light.txt
	$(PIN) pyproject.toml --extra transformers --no-emit-package pip \
		--constraint actions/requirements-full.txt --output-file actions/requirements-torch.txt

# Programs that some tests need. Where they cannot be installed, those tests say that they skipped.
# Ollama stands apart, since it would load llama.cpp's libraries in the place of its own.
.tools:
	-$(or $(CONDA),echo "No micromamba, mamba or conda, so not running:") create --quiet --yes \
		--prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge \
		seaweedfs act actionlint rust 'llama.cpp=*=cpu*'
	-$(or $(CONDA),:) create --quiet --yes \
		--prefix "$(CURDIR)/.tools/ollama" --override-channels --channel conda-forge 'ollama=*=cpu*'

$(BIN)/pip:
	$(or $(PYTHON),$(error Python 3.11 or later is needed)) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# pip would compile every file, on one core. Those in these folders are most of that work.
SELDOM_IMPORTED := /site-packages/(.*/tests|transformers/models/(?!auto/)[^/]+)/
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	-$(BIN)/python -m compileall -qq -j 0 -x '$(SELDOM_IMPORTED)' .venv/lib
	touch $@ .venv/installed
