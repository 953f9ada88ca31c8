PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
NATIVE := $(wildcard csrc/*.cpp csrc/*.h csrc/simd/*)

.PHONY: demo test lint format install

demo: $(INSTALLED)
	$(BIN)/rondel demo

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(NATIVE)
	@command -v $(firstword $(CXX)) >/dev/null || { \
	  echo "rondel needs a C++20 compiler, and '$(CXX)' was not found." >&2; \
	  echo "On Debian or Ubuntu: apt install g++. On macOS: xcode-select --install." >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[test,lint]"
	touch $@
