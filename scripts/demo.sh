#!/usr/bin/env bash
# Checks a tensor-parallel Megatron GPT against one rank: as it is, with a silent bug, and with a bug
# that only exact mode can see. Fails unless each gets its verdict, and each bug the right module.
# Usage: demo.sh FOLDER, from the repository's root and with ttrace on the PATH
set -euo pipefail

runs=$1
model='examples/megatron/train.py --style llama --bf16'
reference="torchrun --standalone --nproc-per-node 1 $model"
candidate="torchrun --standalone --nproc-per-node 2 $model --tp 2"
culprit=decoder.layers.1.mlp.linear_fc2

fail() {
  echo "error: $1" >&2
  exit 1
}

# expect_blame STATUS REPORT
expect_blame() {
  (($1 == 1)) || fail "the buggy run should diverge (status 1), but the status is $1"
  blamed=$(python -c 'import json, sys; print(json.load(sys.stdin)["findings"][0]["module"])' <"$2")
  [[ $blamed == "$culprit" ]] || fail "the bug is in $culprit, but ttrace blames $blamed"
}

# record NAME FLAGS
record() {
  ttrace record "$runs/$1" -- sh -c "$candidate $2" >"$runs/$1.log" 2>&1 ||
    fail "the buggy run did not finish; see $runs/$1.log"
}

rm -rf "$runs"/{1,2,buggy,buggy.log,buggy.json,tiny,tiny.log,tiny.json}

printf '\n== 1 of 4. A BF16 Llama-style GPT on two tensor-parallel ranks, against one rank\n\n'
ttrace check --dir "$runs" --reference "$reference" --candidate "$candidate" ||
  fail "the correct run should match"

printf '\n== 2 of 4. The same, with an all-reduce dropped from %s\n\n' "$culprit"
record buggy '--bug missing-forward-reduce'
status=0
ttrace compare "$runs/1/reference" "$runs/buggy" --json "$runs/buggy.json" || status=$?
expect_blame $status "$runs/buggy.json"

tiny='--bug scaled-output --size 1e-8'
printf '\n== 3 of 4. With that output too large by one part in 100 million, BF16 hides the bug\n\n'
record tiny "$tiny"
ttrace compare "$runs/1/reference" "$runs/tiny" | sed -n 1,3p ||
  fail "an ordinary check should not see this bug"

printf '\n== 4 of 4. Exact mode finds it\n\n'
status=0
ttrace check --exact --no-narrow --dir "$runs" --reference "$reference" \
  --candidate "$candidate $tiny" --json "$runs/tiny.json" || status=$?
expect_blame $status "$runs/tiny.json"
