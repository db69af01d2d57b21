#!/usr/bin/env bash
# Runs a long command under a title. Of its output, this shows only how far Ninja and pip have got,
# and the end of it if the command fails.
# Usage: with-progress.sh TITLE COMMAND...
set -uo pipefail

title=$1
shift
log=$(mktemp)
trap 'rm -f "$log"' EXIT

echo "==> $title"
"$@" 2>&1 | tee "$log" |
  sed -nuE "s|^ *\[([0-9]+)/([0-9]+)\] Building.*|    $title: \1 of \2|p
            s|^(Installing collected packages).*|    $title: unpacking|p"
status=${PIPESTATUS[0]}
if ((status == 0)); then
  echo "    $title: done in $SECONDS s"
else
  tail -n 80 "$log" >&2
  echo "error: this failed: $*" >&2
fi
exit "$status"
