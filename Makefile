# Every target installs and builds what it needs, and is safe to repeat. See CONTRIBUTING.md.

PYTHON       ?= python3
VENV         ?= .venv
BUILD        ?= build/dev
DIST         ?= dist
REQUIREMENTS ?= requirements/dev.txt
PYTEST_FLAGS ?= -n auto --maxprocesses 4 --dist loadfile
FUZZ_SECONDS ?= 1200
JOBS         ?= 2
# One translation unit per folder: quicker from scratch, slower after an edit.
UNITY        ?= ON

NATIVE  := libttrace thresholds compare report check cli collect hooks python
FOLDERS ?= $(NATIVE) $(wildcard benchmarks examples scripts tests)

export PATH := $(abspath $(VENV))/bin:$(PATH)
# With relative paths in its keys, ccache serves every build folder and every clone.
export CCACHE_BASEDIR := $(CURDIR)
# Left alone, pip and CMake would call the compiler by different names, which ccache tells apart.
export CXX
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
MAKEFLAGS += --no-print-directory

BIN       := $(VENV)/bin
STAGE     := scripts/with-progress.sh
PEERS     := build/peers
STACKS    := build/stacks
PACKAGES  := $(VENV)/.packages-installed
INSTALLED := $(VENV)/.ttrace-installed-unity-$(UNITY)
# Folders count too, because removing a source changes only its folder.
SOURCES   := pyproject.toml CMakeLists.txt python/CMakeLists.txt \
             $(shell find cmake python/src $(filter-out python,$(NATIVE)))
FIND_CPP  := find $(FOLDERS) '(' -name '*.cpp' -o -name '*.h' ')'
# The same compiler flags as in CMakePresets.json, so that each object is compiled once.
PIP_BUILD := --no-build-isolation --no-deps $(addprefix -Ccmake.define., \
             CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CXX_FLAGS_RELEASE=-O2 \
             CMAKE_EXPORT_COMPILE_COMMANDS=ON CMAKE_UNITY_BUILD=$(UNITY) TTRACE_TORCH=ON)

.PHONY: test-all stacks test-stacks test-oldest accuracy-exact mutants-exact test-gpu test-huge sanitize-threads
.PHONY: setup system venv demo test build-cpp test-cpp test-python test-install test-newest \
        mutants zoo zoo-live faults accuracy bench plot sanitize wheel lint lint-python lint-cpp format clean
.PHONY: accuracy-sketch mutants-sketch build-sanitizers fuzz fuzz-trace fuzz-yaml
.PHONY: accuracy-audit accuracy-kernels mutants-audit zoo-audit docs lint-docs build-program

setup: $(INSTALLED)

system:
	@scripts/install-packages.sh $(PYTHON)

venv: $(PACKAGES)

$(PACKAGES): $(REQUIREMENTS) requirements/common.txt | system
	@test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(STAGE) 'Installing Python packages' $(BIN)/pip install -r $(REQUIREMENTS)
	@touch $@

# The stamp takes the time of the build's start, so that an edit during the build is not missed.
$(INSTALLED): $(PACKAGES) $(SOURCES) | system
	@rm -f $(VENV)/.ttrace-installed-* && touch $@.new
	@$(STAGE) 'Building ttrace' $(BIN)/pip install -v $(PIP_BUILD) -Cbuild-dir=$(BUILD) --editable .
	@mv $@.new $@

# The code that needs no torch compiles while pip installs, and `setup` then finds it in ccache.
demo:
	@test -e $(PACKAGES) || $(MAKE) --jobs 2 venv build-program
	@$(MAKE) setup
	@scripts/demo.sh ttrace-runs/demo

test: test-cpp test-python

build-program: system
	@cmake --preset no-torch -DCMAKE_UNITY_BUILD=$(UNITY) >/dev/null
	@$(STAGE) 'Compiling the core' cmake --build --preset no-torch --target ttrace_cli

build-cpp: system
	cmake --preset no-torch -DCMAKE_UNITY_BUILD=$(UNITY) >/dev/null
	cmake --build --preset no-torch

test-cpp: build-cpp
	ctest --preset no-torch --parallel $(CMAKE_BUILD_PARALLEL_LEVEL)

# Megatron-Core has its training loop from 0.17 on, and uses TransformerEngine if it can find it.
# So each of the two gets a folder of its own.
INSTALL_APART = $(BIN)/pip install --quiet --no-deps --ignore-requires-python --target $(STACKS)
stacks: $(STACKS)/.installed
$(STACKS)/.installed: requirements/stacks.txt | venv
	rm -rf $(STACKS)
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(INSTALL_APART)/common --no-build-isolation -r $<
	$(INSTALL_APART)/megatron --only-binary :all: megatron-core==0.17.1
	$(INSTALL_APART)/engine transformer-engine==2.21.0
	@touch $@

test-stacks: setup stacks
	$(BIN)/pytest tests/stacks -m 'sweep or not sweep' $(PYTEST_FLAGS)

test-all: PYTEST_FLAGS += -m 'not install'
test-all: test

test-python: setup stacks
	@scripts/install-packages.sh $(PYTHON) test
	$(BIN)/pytest $(PYTEST_FLAGS)

test-huge: setup
	$(BIN)/pytest tests/capture/huge_tensor.py

test-gpu: setup
	$(BIN)/pytest -m gpu $(PYTEST_FLAGS)

test-install: setup
	$(BIN)/pytest -m install

zoo: setup
	$(BIN)/python benchmarks/zoo_scoreboard.py

zoo-audit: setup
	$(BIN)/python benchmarks/zoo_audit.py

zoo-live: setup
	$(BIN)/python benchmarks/zoo_live.py

faults: setup
	$(BIN)/python benchmarks/faults/kills.py
	$(BIN)/python benchmarks/faults/growth.py
	$(BIN)/python benchmarks/faults/corruptions.py

# Each sweep goes on where it stopped, until the sources change.
results = $$([ build/$(1).jsonl -nt $(INSTALLED) ] || rm -f build/$(1).jsonl; echo build/$(1).jsonl)

accuracy: setup
	$(BIN)/python benchmarks/accuracy/sweep.py $(call results,accuracy)
	$(BIN)/python benchmarks/accuracy/architectures.py $(call results,architectures) --jobs $(JOBS)

mutants: setup
	$(BIN)/python benchmarks/mutants/run.py $(call results,mutants) --jobs $(JOBS)

accuracy-exact: setup
	$(BIN)/python benchmarks/accuracy/modes.py --exact --jobs $(JOBS)

accuracy-sketch: setup
	$(BIN)/python benchmarks/accuracy/modes.py --sketch --jobs $(JOBS)

accuracy-audit: setup
	$(BIN)/python benchmarks/accuracy/correct_audits.py --jobs $(JOBS)

accuracy-kernels: setup
	$(BIN)/python benchmarks/accuracy/kernel_pairs.py

mutants-audit: setup
	$(BIN)/python benchmarks/mutants/derivatives.py --jobs $(JOBS)

mutants-sketch: setup
	$(BIN)/python benchmarks/mutants/run.py $(call results,mutants-sketch) --sketch \
	    --whole $(call results,mutants) --jobs $(JOBS)
	$(BIN)/python benchmarks/mutants/run.py $(call results,mutants-exact-sketch) --exact --sketch \
	    --whole $(call results,mutants-exact) --jobs $(JOBS)

mutants-exact: setup
	$(BIN)/python benchmarks/mutants/run.py $(call results,mutants-exact) --exact --jobs $(JOBS)

# msprobe gets a folder of its own, so that its many dependencies stay out of the environment.
$(PEERS)/.installed: requirements/peers.txt requirements/common.txt | venv
	rm -rf $(PEERS)
	$(BIN)/pip install --quiet --target $(PEERS) -r $< -c requirements/common.txt
	@touch $@

bench: setup $(PEERS)/.installed
	@scripts/install-packages.sh $(PYTHON) test
	@$(BIN)/python benchmarks/speed/run.py --build $(BUILD) --peers $(PEERS) $(BENCH_FLAGS)

plot: setup
	$(BIN)/pip install --quiet matplotlib
	$(BIN)/python benchmarks/accuracy/plot.py docs/error-by-depth.png

build/python3.13/bin/python:
	@command -v micromamba >/dev/null || { echo "error: this needs micromamba" >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/build/python3.13 -c conda-forge python=3.13

test-newest: build/python3.13/bin/python
	$(MAKE) test PYTHON=$< VENV=.venv-newest BUILD=build/newest REQUIREMENTS=requirements/newest.txt

test-oldest:
	$(MAKE) demo VENV=.venv-oldest BUILD=build/oldest REQUIREMENTS=requirements/oldest.txt

sanitize-threads:
	@scripts/install-packages.sh $(PYTHON) fuzz
	cmake --preset threads -DCMAKE_UNITY_BUILD=$(UNITY) >/dev/null
	cmake --build --preset threads
	build/threads/tests/cpp/ttrace_sink_tests --gtest_brief=1 --gtest_repeat=3

build-sanitizers:
	@scripts/install-packages.sh $(PYTHON) fuzz
	cmake --preset sanitizers -DCMAKE_UNITY_BUILD=$(UNITY) >/dev/null
	cmake --build --preset sanitizers

sanitize: build-sanitizers sanitize-threads
	ctest --preset sanitizers --parallel $(CMAKE_BUILD_PARALLEL_LEVEL)

fuzz: fuzz-trace fuzz-yaml

fuzz-trace fuzz-yaml: fuzz-%: build-sanitizers
	scripts/fuzz.sh build/sanitizers $* $(FUZZ_SECONDS)

# torch's libraries stay out: the wheel must use those that the user's torch has loaded. So does
# MPI, which must be the launcher's.
wheel: venv
	rm -rf $(BUILD)-wheel/unbundled
	$(BIN)/pip wheel $(PIP_BUILD) -Ccmake.define.TTRACE_MPI=OFF -Cbuild-dir=$(BUILD)-wheel \
	    --wheel-dir $(BUILD)-wheel/unbundled .
	$(BIN)/auditwheel repair --exclude 'libtorch*' --exclude 'libc10*' --wheel-dir $(DIST) \
	    $(BUILD)-wheel/unbundled/*.whl

docs: setup
	$(BIN)/python scripts/reference_pages.py
	$(MAKE) lint-docs
	@echo "To read and search it: $(PYTHON) -m http.server --bind localhost -d build/site"

lint: lint-python lint-cpp lint-docs

# A broken link fails it.
lint-docs: venv
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint-python: venv
	$(BIN)/ruff format --check --quiet $(FOLDERS)
	$(BIN)/ruff check --quiet $(FOLDERS)
	$(if $(filter python%,$(FOLDERS)),$(BIN)/mypy)

lint-cpp: venv
	$(FIND_CPP) -exec $(BIN)/clang-format --dry-run --Werror {} +
	cmake --preset dev -B build/lint -DCMAKE_UNITY_BUILD=ON -DTTRACE_WERROR=OFF \
	    -DTTRACE_BENCHMARKS=ON -DPython_EXECUTABLE=$(abspath $(BIN))/python >/dev/null
	$(BIN)/python scripts/tidy.py build/lint $(FOLDERS)

format: venv
	$(FIND_CPP) -exec $(BIN)/clang-format -i {} +
	$(BIN)/ruff check --quiet --select I --fix $(FOLDERS)
	$(BIN)/ruff format --quiet $(FOLDERS)

clean:
	rm -rf build dist ttrace-runs/demo $(VENV)/.ttrace-installed-*
