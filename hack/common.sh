# shellcheck shell=bash
# Sourced by every script: where things are kept, and a few helpers.
if [[ $(uname) != Linux ]]; then
  echo "error: the tests and the demo need Linux; a virtual machine or WSL will do" >&2
  exit 1
fi
set -euo pipefail
shopt -s inherit_errexit

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Everything that is slow to make. All checkouts of one user share it.
RLJOB_CACHE=${RLJOB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/rljob}
[[ $RLJOB_CACHE == /* ]] || RLJOB_CACHE=$PWD/$RLJOB_CACHE
export ROOT RLJOB_CACHE PATH=$RLJOB_CACHE/bin:$PATH

log() { printf '%(%T)T %s\n' -1 "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
have() { command -v "$1" >/dev/null; }

# A short digest of standard input. Cached things are named by the digest of what made them.
digest() { sha256sum | cut -c1-12; }

# retry SECONDS COMMAND...: quiet until the last try, whose output explains the failure.
retry() {
  local end=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { log "timed out: $*"; "$@"; return; }
    sleep 0.2
  done
}

# quietly COMMAND...: shows the output only on failure.
quietly() {
  local output
  output=$("$@" 2>&1) || { echo "$output" >&2; return 1; }
}

# step STAMP FUNCTION INPUT...: calls FUNCTION unless it has succeeded with the same inputs.
step() {
  local stamp=$1 function=$2 inputs
  shift 2
  inputs=$(digest <<<"$*")
  [[ $(cat "$stamp" 2>/dev/null) == "$inputs" ]] && return
  rm -f "$stamp"
  "$function"
  echo "$inputs" >"$stamp"
}

# lock NAME: waits for other scripts that took NAME, then holds it until this shell ends.
lock() {
  local fd
  mkdir -p "$RLJOB_CACHE/locks"
  exec {fd}>"$RLJOB_CACHE/locks/$1"
  flock -n "$fd" || { log "waiting for another set-up of $1"; flock "$fd"; }
}

# apt_install PACKAGE...: needs root.
apt_install() {
  log "installing with apt-get: $*"
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive quietly apt-get -o DPkg::Lock::Timeout=300 install -y \
    --no-install-recommends --no-remove "$@"
}

# The version that constraints.txt gives a Python package.
pin() { sed -n "s/^$1==//p" "$ROOT/constraints.txt"; }

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU '; }
