#!/usr/bin/env bash
# The check of the device, the ops' tests and the GPU workloads, within 10 minutes on 16 cores.
#
#   benchmarks/on_a_gpu.sh [--dry-run] [arguments of gpu_steps.py]
#
# It installs nothing, and uses $PYTHON or python3. Each stage writes to $OUT, or to a new folder
# in build/, as it goes, and stages.jsonl gets its exit status, which is 124 if time ran out.
# --dry-run runs every stage on a CPU, at small sizes and with no time limit.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${OUT:-$root/build/on_a_gpu-$(date +%Y%m%d-%H%M%S)}
mkdir -p "$out" && out=$(cd "$out" && pwd) && cd "$root" || exit 2
python=${PYTHON:-python3}
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false

if [[ ${1:-} == --dry-run ]]; then
  shift
  set -- --small --rounds 1 "$@"
  export JAX_PLATFORMS=cpu CUDA_VISIBLE_DEVICES=
  deadline='' one_test_in=50 processes=1
else
  "$python" -c 'import jax; jax.devices("gpu")' || exit 2
  export JAX_DISABLE_MOST_OPTIMIZATIONS=0 # the tests must run the programs that users get
  deadline=570 one_test_in=1 processes=14
fi

# stage FILE SECONDS COMMAND...: its output goes to FILE, and its errors to FILE.log.
stage() {
  local file=$1 limit=$2 start=$SECONDS status
  shift 2
  if [[ -z $deadline ]]; then
    limit=0 # which means none
  elif ((limit > deadline - start)); then
    limit=$((deadline > start ? deadline - start : 1))
  fi
  timeout --kill-after=5 "$limit" "$@" >"$out/$file" 2>"$out/$file.log"
  status=$?
  printf '{"file": "%s", "status": %d, "seconds": %d}\n' "$file" $status $((SECONDS - start)) |
    tee -a "$out/stages.jsonl"
}

: >"$out/stages.jsonl"
echo "Writing to $out"

# The table is written row by row, so it shows how far a check got that hangs.
stage device.json 180 "$python" -m ferrax check --device --json &
stage device.txt 180 "$python" -m ferrax check --device
wait
cat "$out/device.txt"

# What differs on a GPU: the ops, with the slow tier for cuDNN and for each implementation.
# xargs spreads the tests over the cores, so that pytest-xdist is not needed.
export PYTEST_ADDOPTS='-p no:cacheprovider -o addopts= --import-mode=importlib -m "not exhaustive"'
stage collected.txt 30 "$python" -m pytest -q --collect-only \
  -k "not checker and not lowers and not cpu and not splash" \
  tests/ops/test_{cudnn,generic,edge_cases,accuracy}.py tests/nn/test_normalization.py \
  tests/rules/test_self_test.py tests/losses
grep '^tests/.*::' "$out/collected.txt" | awk "NR % $one_test_in == 0" >"$out/chosen.txt"
stage tests.txt 150 xargs -a "$out/chosen.txt" -r -d '\n' -n 60 -P $processes \
  "$python" -m pytest -v --tb=short
echo "Of $(wc -l <"$out/chosen.txt") tests, $(grep -o ' PASSED' "$out/tests.txt" | wc -l) passed."
grep -E '^(FAILED|ERROR) ' "$out/collected.txt" "$out/tests.txt" -h | head -n 20

stage steps.txt 570 "$python" benchmarks/gpu_steps.py --json "$out/steps.json" "$@"
cat "$out/steps.txt"

! grep -v '"status": 0,' "$out/stages.jsonl"
