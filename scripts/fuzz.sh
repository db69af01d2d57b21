#!/usr/bin/env bash
# Runs a fuzz target until it fails or its time is up. Its corpus stays for the next run.
# Usage: fuzz.sh BUILD_FOLDER trace|yaml SECONDS
set -euo pipefail

sources=$(dirname "$0")/../tests/fuzz
corpus=$1/corpus/$2
mkdir -p "$corpus"
case $2 in
  trace) options=(-max_len=96 -len_control=0 -entropic_scale_per_exec_time=1) ;;
  yaml) options=(-max_len=2048 -dict="$sources/yaml.dict" "$sources/yaml-seeds") ;;
esac
[[ ! -w /dev/shm ]] || export TMPDIR=/dev/shm
exec "$1/tests/fuzz/fuzz_$2" "$corpus" "${options[@]}" -max_total_time="$3" -timeout=60 \
  -artifact_prefix="$1/$2-" -print_final_stats=1
