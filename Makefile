# Each target but gpu-check first sets up .venv with the locked versions, and builds ibsync in place.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
OUTER_PATH := $(PATH)
export PATH := $(BIN):/usr/lib/ccache:$(PATH)
export CCACHE_NOHASHDIR := 1
# Modules are compiled at their first import, and hundreds of processes then reuse that.
unexport PYTHONDONTWRITEBYTECODE
NATIVE := $(shell find ibsync/engine -name '*.cpp' -o -name '*.h')
WORKERS ?= 3
SEED ?= 0
RUNS ?= 10000
MINUTES ?= 20
RESULTS ?= results/results.json

.PHONY: demo setup test test-fast lint bench figures simulate soak protos gpu-check

demo: setup  # LeNet on Fashion-MNIST, on two local ranks.
	ibsync data fashion-mnist
	ib-train solvers/lenet/solver.prototxt --local 2 --set snapshot_prefix=snapshots/demo

setup: .venv/built

test: setup
	pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder --durations 15 $(TESTS)

test-fast: setup  # Needs no root.
	pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder -m "not slow" $(TESTS)

lint: setup
	ruff check .
	ruff format --check .
	mypy

bench: setup  # ONLY names the benchmarks to run: see benchmarks/run.py --help.
	ibsync data fashion-mnist
	python benchmarks/run.py $(ONLY)

figures: setup  # Writes one run's results into the tables of docs/performance.md.
	python benchmarks/figures.py $(RESULTS)

simulate: setup  # With RANKS, it measures one job of that size. OF may be outages or leases.
	cd tests && python -m simulator$(if $(OF),.$(OF)) --seed $(SEED) --runs $(RUNS) $(if $(RANKS),--ranks $(RANKS))

soak: setup
	cd tests && python -m harness.soak --minutes $(MINUTES)

# Needs no network: it builds beside the torch of PYTHON. REHEARSE=1 needs no GPU either.
gpu-check: PATH := /usr/lib/ccache:$(OUTER_PATH)
gpu-check:
	$(PYTHON) tests/tools/gpu-check $(if $(REHEARSE),--rehearse) $(if $(OUT),--out $(OUT))

protos: setup  # Needs protoc 3.21, whose output every protobuf from 4.21 on can load.
	for pair in cluster:control sync:job library:library train:train caffe:caffe; do \
	  package=ibsync/$${pair%:*}; \
	  protoc --proto_path=$$package=protos --python_out=. --mypy_out=. $$package/$${pair#*:}.proto || exit; \
	done

.venv/locked: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "The locked versions need Python 3.11 or later. Name one: make PYTHON=python3.11"; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --requirement $<
	touch $@

.venv/built: .venv/locked pyproject.toml setup.py $(NATIVE)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-build-isolation \
	  --constraint requirements-dev.txt --editable '.[all]'
	touch $@
