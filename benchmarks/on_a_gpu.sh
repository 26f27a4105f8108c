#!/usr/bin/env bash
# The tests, and then the GPU workloads, with the packages that are already installed.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" XLA_PYTHON_CLIENT_PREALLOCATE=false
python3 -c 'import jax; jax.devices("gpu")' || exit 2

# What differs on a GPU: the ops, with the slow tier for cuDNN and for each implementation.
# xargs spreads the tests over the cores, so that pytest-xdist is not needed.
export PYTEST_ADDOPTS='-q -p no:cacheprovider -o addopts= --import-mode=importlib -m "not exhaustive"'
timeout 30 python3 -m pytest --collect-only -k "not checker and not lowers and not cpu" \
  tests/ops/test_{cudnn,generic,edge_cases,accuracy}.py tests/nn/test_normalization.py tests/losses |
  grep :: | timeout 170 xargs -r -d '\n' -n 60 -P 14 python3 -m pytest
tests=$?
timeout 290 python3 benchmarks/gpu_steps.py "$@" && exit "$tests"
