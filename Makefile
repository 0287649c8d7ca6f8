PYTHON ?= python3

.PHONY: demo test test-frameworks test-export test-libraries test-torch bench-gpu test-native sanitize soak lint bench bench-arrays bench-loops bench-solvers bench-sparse docs site clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/digits.py

test: .venv/ready
	.venv/bin/python -m pytest -n auto --maxprocesses 4

# The tests that need PyTorch and JAX, which `make test` skips unless they are installed.
test-frameworks: .venv/ready
	.venv/bin/python -m pip install --quiet --disable-pip-version-check torch==2.13.0 "jax>=0.10"
	GRADFUSE_REQUIRE_FRAMEWORKS=1 .venv/bin/python -m pytest -n 2 tests/runtime/frameworks "tests/test_docs.py::test_code_blocks[frameworks.md]" "tests/test_docs.py::test_code_blocks[torch.md]"

# Documented calls of other packages, each held against differences. CALLS=astropy runs one package's.
test-libraries: .venv-libraries/ready
	.venv-libraries/bin/python tests/libraries/survey.py $(CALLS)

# Every row of the op table as exported C.
test-export: .venv/ready
	GRADFUSE_EXPORT_EVERY=1 .venv/bin/python -m pytest -n auto tests/compiler/ops/test_ops.py -k exported

# The op table, the corpora and the random programs again, in C; then the same under AddressSanitizer and UBSan.
# SAMPLE=10 runs ten tests of each file, and CC=clang chooses the compiler for test-native.
SUITES = tests/compiler/ops/test_ops.py tests/test_corpus.py tests/test_random_programs.py tests/test_flow_programs.py tests/test_found_in_flow.py tests/compiler/solvers/test_solver_programs.py
NATIVE_TESTS = --native $(if $(SAMPLE),--sample $(SAMPLE)) $(SUITES) tests/compiler/backends/c/test_native_programs.py
test-native: .venv/ready
	.venv/bin/python -m pytest -n auto $(NATIVE_TESTS)

# The same suites on the PyTorch back end. SAMPLE works here too.
test-torch: .venv/ready
	.venv/bin/python -m pip install --quiet --disable-pip-version-check torch==2.13.0
	.venv/bin/python -m pytest -n auto --torch -k "not exported and not native" $(if $(SAMPLE),--sample $(SAMPLE)) $(SUITES)

sanitize: .venv/ready
	CC="env -u LD_PRELOAD gcc" GRADFUSE_CFLAGS="-Og -fsanitize=address,undefined -fno-sanitize-recover=all" \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	.venv/bin/python -m pytest -n auto $(NATIVE_TESTS)

# Fails unless mappings and memory stay flat over this many different native builds in one process.
BUILDS = 20000
soak: .venv/ready
	.venv/bin/python tests/many_builds.py $(BUILDS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/compare.py --systems gradfuse-native,gradfuse-numpy,jax-jit

# Needs a PyTorch and a JAX that can use the GPU.
bench-gpu:
	$(PYTHON) benchmarks/gpu.py

bench-arrays: .venv-bench/ready
	.venv-bench/bin/python benchmarks/simulate.py benchmarks/arrays.py

bench-loops: .venv-bench/ready
	.venv-bench/bin/python benchmarks/simulate.py benchmarks/loops.py

bench-solvers: .venv-bench/ready
	.venv-bench/bin/python benchmarks/simulate.py benchmarks/solvers.py

bench-sparse: .venv-bench/ready
	.venv-bench/bin/python benchmarks/sparsity.py benchmarks/patterns.py
	.venv-bench/bin/python benchmarks/sparse_scaling.py

# Rewrites the files that are generated from the code: docs/coverage.md and tests/golden.
docs: .venv/ready
	.venv/bin/python -m pytest tests/test_docs.py tests/compiler/backends/test_source.py --update

# The manual as a site with search, in site/.
site: .venv-site/ready
	.venv-site/bin/mkdocs build --strict

clean:
	rm -rf .venv .venv-libraries .venv-demo .venv-bench .venv-site dist site

.venv/ready: EXTRAS = test,lint
.venv-demo/ready: EXTRAS = demo
.venv-bench/ready: EXTRAS = bench
.venv-site/ready: EXTRAS = docs
.venv-libraries/ready: EXTRAS = libraries
.venv/ready .venv-libraries/ready .venv-demo/ready .venv-bench/ready .venv-site/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	touch $@
