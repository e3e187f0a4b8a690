PYTHON ?= python3
BIN := .venv/bin
RUNS ?= runs
DEVICE ?= cpu
POLICIES ?= d3qn bilevel rosco
SHIPPED := $(filter d3qn bilevel,$(POLICIES))
STUBS ?= client
BUDGET ?= standard
BUILD_TOOLS := mypy setuptools types-grpcio types-protobuf

.PHONY: help build demo test bench versus soak lint train export bundles suite experiments dashboards proto

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

.venv/base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e . $(BUILD_TOOLS)
	touch $@

.venv/full: .venv/base
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[train,cluster,dev]'
	touch $@

build: .venv/base ## Compile the core, if its sources changed
	@$(BIN)/python controller/compile_modules.py

demo: build ## Serve the shipped policies, replay terminals against them, write a report
	$(BIN)/offramp demo

test: .venv/full build ## Run the tests
	$(BIN)/python -m pytest -n 2 --dist loadfile

bench: .venv/full build ## Measure speed beside baselines, into results/speed.json; ONLY picks groups
	$(BIN)/python benchmarks/bench.py $(ONLY)

versus: .venv/full build ## Compare lost requests with HAProxy, into results/; ONLY picks cases
	$(BIN)/python benchmarks/versus_haproxy.py $(ONLY)

soak: .venv/full build ## Play 10,000 seeds of faults, reach every limit, send a million decisions and HTTP requests, and time a failover and a restart
	OFFRAMP_FAULT_SEEDS=10000 $(BIN)/python -m pytest -q -n 2 tests/controller/core/test_faulty_site.py
	$(BIN)/python benchmarks/at_limits.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/soak_gateway.py
	$(BIN)/python benchmarks/soak_failover.py
	$(BIN)/python benchmarks/soak_restart.py

lint: .venv/full ## Run ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy controller/compile_modules.py controller/hatch_build.py
	$(BIN)/lint-imports

train: .venv/full build ## Train each of POLICIES into RUNS, side by side; a stopped run resumes
	$(MAKE) --no-print-directory -j 2 $(POLICIES:%=train-%)

train-rosco: override DEVICE := cpu
train-%:
	$(BIN)/offramp train --policy $* --out $(RUNS)/$* --device $(DEVICE) --resume

export: .venv/full build ## Turn the trained runs into bundles, and print how to serve them
	@for policy in $(POLICIES); do \
		PATH="$(CURDIR)/$(BIN):$$PATH" offramp export $(RUNS)/$$policy --out $(RUNS)/$$policy.onnx || exit; \
	done

bundles: export ## Replace the shipped bundles with the exported ones
	cp $(SHIPPED:%=$(RUNS)/%.onnx) controller/offramp_controller/policies/bundles/

suite: build ## Run every policy on every case of the suite, into results/suite
	$(BIN)/offramp experiment suite

experiments: .venv/full build ## Repeat the papers' experiments at BUDGET
	$(BIN)/offramp experiment papers --budget $(BUDGET)

dashboards: .venv/full ## Build the Grafana dashboards under deploy/
	$(BIN)/python deploy/grafana/build.py

proto: .venv/full ## Generate the Python stubs from proto/
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I proto \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) proto/offramp/v1/*.proto
