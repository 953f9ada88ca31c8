PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NATIVE := $(wildcard csrc/*.c csrc/*.cpp csrc/*.h csrc/*/*)
CMAKE := CMakeLists.txt csrc/kernels.cmake
SOURCES = $(shell find src -type f ! -name '*.pyc')

KERNEL_TESTS ?= tests/layers/test_against_torch.py tests/layers/test_bad_calls.py \
  tests/layers/test_entropy.py tests/layers/test_options.py tests/layers/test_time.py \
  tests/layers/test_matmul_precision.py tests/layers/test_frozen.py tests/layers/test_steps.py \
  tests/runtime/test_stream.py tests/runtime/test_whole_models.py tests/runtime/test_step_modules.py \
  tests/cells tests/loops

.PHONY: demo measure test test-slow test-triton test-gpu gpu-run test-programs test-recipes test-targets test-versions test-install sanitize fuzz lint format docs site install

demo: $(INSTALLED)
	$(BIN)/rondel demo

# A worker for each core. Tests of threads ask for more, and their idle threads must sleep.
# Tests that start Python would compile rondel anew each time without its bytecode.
WORKERS = PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto

test: $(INSTALLED)
	$(WORKERS) --dist worksteal -m "not slow"

test-slow: $(INSTALLED)
	$(WORKERS) --dist worksteal -m slow

test-programs: $(INSTALLED)
	RONDEL_PROGRAMS=$(or $(COUNT),1000) $(WORKERS) tests/cells/test_random_programs.py tests/loops/test_random_loops.py

# It installs no compiler or emulator: a test that lacks one names its package.
test-targets: $(INSTALLED)
	RONDEL_TARGETS=1 $(WORKERS) --dist worksteal tests/targets

RECIPES := build/recipes/venv

# torch comes first, so that no library picks another. The page names these versions.
$(RECIPES)/installed: pyproject.toml constraints.txt $(CMAKE) $(NATIVE)
	test -x $(RECIPES)/bin/pip || $(PYTHON) -m venv $(RECIPES)
	$(RECIPES)/bin/pip install --quiet --constraint constraints.txt torch
	$(RECIPES)/bin/pip install --quiet --constraint constraints.txt --editable ".[onnx]" \
	  -C build-dir=build/recipes/objects pytest "darts[torch]==0.48.*" "neuralforecast==3.3.*" \
	  "pytorch-forecasting==1.8.*" "sb3-contrib==2.9.*" "optuna==5.1.*" "tensorboard==2.22.*"
	touch $@

test-recipes: $(RECIPES)/installed
	RONDEL_RECIPES=1 $(RECIPES)/bin/pytest tests/recipes

BENCH := build/benchmarks/venv

# A copy of the package, so that edits do not reach a run. OpenVINO's one further need is its telemetry.
$(BENCH)/installed: pyproject.toml constraints.txt $(CMAKE) $(NATIVE) $(SOURCES)
	test -x $(BENCH)/bin/pip || $(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/pip install --quiet --constraint constraints.txt torch
	$(BENCH)/bin/pip install --quiet --constraint constraints.txt ".[bench]" -C build-dir=build/benchmarks/objects
	$(BENCH)/bin/pip install --quiet --no-deps openvino
	touch $@

measure: $(BENCH)/installed
	$(BENCH)/bin/python benchmarks/measure.py $(DATA) $(if $(ONLY),--only $(ONLY))

VERSIONS := build/versions
VERSION_TESTS ?= -m "not slow" tests
# The lower bounds that pyproject.toml gives, as pins.
OLDEST = $(shell sed -nE 's/^  "(numpy|pandas|torch)>=([0-9.]+)",$$/"\1==\2.*"/p' pyproject.toml)

# One wheel serves both environments. The build tools stay in place, so CMake reuses its objects.
$(VERSIONS)/wheel/built: pyproject.toml $(CMAKE) $(NATIVE) $(SOURCES)
	test -x $(VERSIONS)/tools/bin/pip || $(PYTHON) -m venv $(VERSIONS)/tools
	$(VERSIONS)/tools/bin/pip install --quiet scikit-build-core nanobind cmake ninja
	rm -rf $(@D)
	$(VERSIONS)/tools/bin/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(@D) . \
	  -C build-dir=$(VERSIONS)/objects
	touch $@

test-versions: test-oldest test-newest

test-oldest: PINS = $(OLDEST)
test-newest: PINS = --upgrade numpy pandas torch
.PHONY: test-oldest test-newest
test-oldest test-newest: BIN = $(VERSIONS)/$(@:test-%=%)/bin
test-oldest test-newest: $(VERSIONS)/wheel/built
	test -x $(BIN)/pip || $(PYTHON) -m venv $(dir $(BIN))
	$(BIN)/pip install --quiet $(PINS) "$$(echo $(<D)/*.whl)[test]"
	$(BIN)/pip install --quiet --no-deps --force-reinstall $(<D)/*.whl
	$(BIN)/pip freeze | grep -E '^(numpy|pandas|torch)=='
	$(WORKERS) --dist worksteal $(VERSION_TESTS)

test-install:
	PYTHON=$(PYTHON) bash tests/project/install.sh

test-triton: $(INSTALLED)
	$(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install --quiet --constraint constraints.txt triton
	TRITON_INTERPRET=1 $(WORKERS) tests/gpu/test_kernels.py tests/gpu/test_custom_kernels.py tests/gpu/test_loops.py
	RONDEL_COMPILE=1 $(WORKERS) tests/gpu/test_compilation.py

CARRIED := $(if $(WHEELS),$(or $(wildcard $(WHEELS)/*.whl),$(error $(WHEELS) holds no wheel)))

# It needs no network. $(PYTHON) has torch, Triton, pytest, scikit-build-core and nanobind, and
# rondel's other dependencies are there too, among the wheels, or done without.
build/gpu/built: pyproject.toml $(CMAKE) $(NATIVE) $(SOURCES) $(CARRIED)
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
	  --target build/gpu -C build-dir=build/gpu-objects . $(CARRIED)
	touch $@

ON_GPU := PYTHONPATH=$(CURDIR)/build/gpu:$$PYTHONPATH $(PYTHON)

test-gpu: build/gpu/built
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU.')"
	$(ON_GPU) -m pytest --noconftest -rfEs tests/gpu

gpu-run: build/gpu/built
	$(ON_GPU) benchmarks/gpu_run.py $(or $(OUT),build/gpu-logs) $(if $(PARTS),--parts $(PARTS)) $(if $(REHEARSE),--rehearse)

# Linux and GCC. `python -S` leaves out the editable install, which would hide this build.
sanitize: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized/site . \
	  -C build-dir=build/sanitized/objects -C cmake.define.RONDEL_SANITIZE=ON -C install.strip=false
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitized/site:$$(echo .venv/lib/*/site-packages) \
	  $(BIN)/python -S -m pytest --capture=sys $(KERNEL_TESTS)

fuzz: $(INSTALLED)
	$(BIN)/python tests/fuzz.py --minutes $(or $(MINUTES),20)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

docs: $(INSTALLED)
	$(BIN)/python docs/make_keywords.py > src/rondel/keywords.py
	$(BIN)/python docs/make_reference.py > docs/reference.md
	$(MAKE) --no-print-directory site

# It writes only build/site. Signatures are laid out by the ruff on PATH.
site: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(CMAKE) $(NATIVE)
	@command -v $(firstword $(CXX)) >/dev/null || { \
	  echo "rondel needs a C++20 compiler, and '$(CXX)' was not found." >&2; \
	  echo "On Debian or Ubuntu: apt install g++. On macOS: xcode-select --install." >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,lint,docs]"
	touch $@
