PYTHON ?= python3
# PyTorch's CPU wheel index, for machines where PyPI's torch is the far larger CUDA build.
export TORCH_INDEX_URL ?=

BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup
CLUSTER := e2e/cluster
CRD := specdecode.dev_specdecodedeployments.yaml
CRD_COPIES := crds/$(CRD) charts/specdecode/crds/$(CRD)
BENCHMARKS ?= speed long_prompts stalls w8a8 overhead parsing perplexity w4a16 tuning estimates drafters swap scaling router capture cache_memory soak experts_check overlap pipeline
NATIVE_SOURCES := kernels/CMakeLists.txt $(shell find kernels/csrc 2>/dev/null)

.NOTPARALLEL:
.PHONY: help install lint unit integration triton-compile triton-emulate e2e test demo cluster-up cluster-down images crds bench gpu-check host tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "%-14s%s\n", $$1, $$2}' Makefile

install: .venv/installed ## Make .venv, with the commands in .venv/bin

.venv/installed: pyproject.toml $(NATIVE_SOURCES)
	@scripts/install.sh $(PYTHON)
	@touch $@

lint: install tools ## Check style, types, imports, the chart, its alerts, the workflows and the CRD
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	e2e/tools/bin/helm lint --strict charts/specdecode
	e2e/tools/bin/promtool test rules tests/chart/alerts.yaml
	PATH=$(CURDIR)/e2e/tools/bin:$$PATH actionlint .github/workflows/*.yaml
	@for copy in $(CRD_COPIES); do \
	  $(BIN)/specdecode-operator crd | diff -u $$copy - || \
	    { echo "$$copy is out of date. Run: make crds" >&2; exit 1; }; \
	done

unit: install ## Run the tests that start no server or rank
	$(PYTEST) -m 'not (integration or compiles)'

# Where Python may not write bytecode, each process would compile the sources again.
integration: install ## Run the tests that start servers, ranks and commands; needs no cluster
	@$(BIN)/python -m compileall -q control kernels router runtime
	$(PYTEST) -m integration

triton-compile: install ## Compile the Triton kernels for three GPU generations; needs no GPU
	TRITON_INTERPRET=0 $(BIN)/pytest -m compiles --numprocesses=auto --maxprocesses=4 tests/kernels

# ttsem asks for Python 3.12, but this release also runs on 3.11. It stays out of the venv.
triton-emulate: install ## Run the Triton kernels' compiled IR on a CPU, in bf16; optional
	$(BIN)/pip install --quiet --upgrade --no-deps --ignore-requires-python --target build/ttsem ttsem==0.1.0
	TRITON_INTERPRET=0 PYTHONPATH=build/ttsem $(BIN)/python scripts/emulate_kernels.py

e2e: host tools install ## Run the tests on real pods
	@$(CLUSTER)/test.sh

test: host tools install ## All of the five above
	@scripts/test.sh

demo: cluster-up ## Stream an answer from a pod of the local cluster
	@e2e/kx $(CLUSTER)/demo.sh

cluster-up: host tools install ## Start the local cluster, or update it to this checkout
	@$(CLUSTER)/up.sh

cluster-down: ## Stop the local cluster
	@$(CLUSTER)/down.sh

images: ## Build the container images; takes REGISTRY, TAG and TARGETS
	@scripts/images.sh

crds: install ## Generate the CRD and its reference page from the resource's types
	$(BIN)/specdecode-operator crd | tee $(CRD_COPIES) >/dev/null
	$(BIN)/python scripts/reference.py >docs/reference.md

bench: install ## Measure the published figures; takes BENCHMARKS
	$(BIN)/pip install --quiet --editable '.[bench]'
	for name in $(BENCHMARKS); do \
	  $(BIN)/python benchmarks/$$name.py || exit; \
	done

gpu-check: ## Check the kernels, tokens and step times on a GPU; FLAGS=--cpu tries the script alone
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check $(FLAGS)

host:
	@$(CLUSTER)/host.sh

tools:
	@$(CLUSTER)/tools.sh
