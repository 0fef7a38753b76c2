# Each target sets up what it needs in .venv, so all of them work on a fresh machine.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles the modules that it imports; compiling all of torch in advance takes minutes.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

BUILD_REQUIRES := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,)
NATIVE := $(shell find csrc benchmarks approx_linear -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' -o -name '*.c')

.PHONY: test sanitize sanitize-gpu demo lint format build clean
.NOTPARALLEL:

test: $(VENV)/.test build
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# Builds a copy of the package, so the ordinary build stays as it is. Python is not instrumented, so
# the runtime is preloaded, with libstdc++ for the exceptions that it intercepts. This needs g++.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
KERNEL_TESTS := $(patsubst %,tests/test_%.py,kernels operators wide floats gradients differential)
sanitize: $(VENV)/.test
	mkdir -p build/sanitize
	cd build/sanitize && rm -rf approx_linear csrc tests
	cp -Rp approx_linear csrc tests setup.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && APPROX_LINEAR_CUDA=0 CXXFLAGS='-O1 -g1 $(SANITIZERS)' LDFLAGS='$(SANITIZERS)' \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(abspath $(BIN))/python -m pytest --capture=sys -m 'not gpu' \
		$(KERNEL_TESTS) $(PYTEST_ARGS)

GPU_CHECKS := memcheck racecheck initcheck synccheck
.PHONY: $(GPU_CHECKS)
sanitize-gpu: $(GPU_CHECKS)

# initcheck must follow the writes of torch's kernels too. Its check of cudaMemcpy is off, because
# torch's unfold and its tracing copy tensors before they fill them.
CHECK_FLAGS = --kernel-name kns=approx
initcheck: CHECK_FLAGS = --check-api-memory-access no
$(GPU_CHECKS): $(VENV)/.test build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ $(CHECK_FLAGS) --error-exitcode 1 \
		$(BIN)/python -m pytest --require-gpu -m 'gpu and not allocator' --sanitizer $@ $(PYTEST_ARGS)

demo: $(VENV)/.demo build
	$(BIN)/approx-linear demo

lint: $(VENV)/.dev build
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	find csrc -name '*.cpp' | xargs -n 1 -P "$$(nproc)" $(BIN)/clang-tidy --quiet -p build

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Compiles only what has changed since the install or the last build.
build: $(VENV)/.build
	$(BIN)/python setup.py --quiet build_ext --inplace

clean:
	rm -rf build dist approx_linear/*.so

$(VENV)/.build: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(BUILD_REQUIRES)
	touch $@

# One stamp for each extra. Without isolation, pip builds against the torch that is already here.
$(VENV)/.demo $(VENV)/.test $(VENV)/.dev: $(VENV)/.%: $(VENV)/.build
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@
