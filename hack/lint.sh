#!/usr/bin/env bash
# Style, types, import rules, shell scripts and workflows. Every check runs, even after one fails.
. "$(dirname "$0")/common.sh"
cd "$ROOT"
PATH=$ROOT/.venv/bin:$PATH

failed=0
check() {
  echo "+ $1"
  "$@" || failed=1
}

check ruff check
check ruff format --check
check mypy
check lint-imports --no-logo
if hack/tools.sh actionlint shellcheck; then
  mapfile -t scripts < <(find e2e hack -name '*.sh')
  check shellcheck .ci/run "${scripts[@]}"
  check actionlint .github/workflows/*.yaml
elif (($? == 3)); then
  echo "SKIPPED: the checks of shell scripts and workflows"
else
  failed=1
fi
exit $failed
