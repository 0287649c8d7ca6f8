PYTHON ?= python3

.PHONY: demo test lint bench docs clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/digits.py

test: .venv/ready
	.venv/bin/python -m pytest -n auto --maxprocesses 4

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python benchmarks/compare.py --systems gradfuse-numpy,jax-jit,autograd

# Rewrites the files that are generated from the code: docs/coverage.md and tests/golden.
docs: .venv/ready
	.venv/bin/python -m pytest tests/test_docs.py tests/test_source.py --update

clean:
	rm -rf .venv .venv-demo .venv-bench dist

.venv/ready: EXTRAS = test,lint
.venv-demo/ready: EXTRAS = demo
.venv-bench/ready: EXTRAS = bench
.venv/ready .venv-demo/ready .venv-bench/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]"
	touch $@
