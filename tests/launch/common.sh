# shellcheck shell=bash
# What the tests of launch/ share. They run the program that $LOCKSTEP names.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
job=(--data "$root/tests/fixtures/parity/text.txt" --model "$root/tests/fixtures/parity/start"
  --reduce ordered --val-fraction 0 --threads 1 --steps 1000000)

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# field RUN NAME: of the run's summary.
field() { sed -n "s/^  \"$2\": \"\?\([^\",]*\).*/\1/p" "$1/summary.json"; }

# wait_for PATH PROCESS
wait_for() {
  until [[ -s $1 ]]; do
    kill -0 "$2" || fail "the job ended before it wrote $1"
    sleep 0.02
  done
}

# expect_unbroken RUN: it has the state of one rank that ran as far without a break.
expect_unbroken() {
  local steps
  steps=$(field "$1" steps)
  "$LOCKSTEP" train "${job[@]}" --out "$1.unbroken" --stop-after "$steps" >/dev/null
  [[ $(field "$1" state_hash) == $(field "$1.unbroken" state_hash) ]] || fail "$1 has another hash"
  (($(wc -l <"$1/metrics.jsonl") == steps)) || fail "$1 has not logged each step once"
}
