#!/usr/bin/env bash
# Builds each package, installs it outside the checkout, and does the main job with it.
# It needs maturin and pipx on the path. The profile is dev unless another is given.
set -euo pipefail
profile=${1:-dev}
checkout=$(cd "$(dirname "$0")/../.." && pwd)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The demo's answer is played back to a recording, and that recording to a client.
main_job() (
  cd "$(mktemp -d -p "$scratch")"
  dsh() { env -i PATH="$PATH" DSH_CONFIG=/dev/null DSH_DATA_DIR="$PWD/data" "$program" "$@"; }
  program=$1
  body='{"model":"demo","stream":true,"messages":[{"role":"user","content":"Hello."}]}'
  # shellcheck disable=SC2016
  client=(sh -c 'curl -fsS --noproxy "*" "$OPENAI_BASE_URL/chat/completions" -d "$0"' "$body")
  dsh chat Hello. | grep 'not a model' >/dev/null
  dsh export --all -o demo.jsonl
  dsh playback demo.jsonl -- "$program" record -o run.jsonl -- "${client[@]}" >recorded
  dsh playback run.jsonl -- "${client[@]}" >played
  grep -q DONE played
  cmp recorded played
  # shellcheck disable=SC2016
  dsh playback demo.jsonl -- "$program" record -- sh -c \
    'curl -fsS --noproxy "*" "${OPENAI_BASE_URL%%/record/*}/app.js" >page && "$@"' sh "${client[@]}" >/dev/null
  [ -s page ]
  echo "$1 works"
)

(cd "$checkout" && maturin build --quiet --locked --profile "$profile" --out "$scratch/wheels")
PIPX_HOME=$scratch/pipx PIPX_BIN_DIR=$scratch/bin PIPX_MAN_DIR=$scratch/man \
  pipx install --quiet --suffix=-sessions wheels/*.whl
main_job "$scratch/bin/dsh-sessions"

(cd "$checkout" && cargo package --quiet --workspace --locked --allow-dirty --no-verify --target-dir "$scratch/packed")
for crate in packed/package/*.crate; do tar xzmf "$crate"; done
storage=$(echo "$scratch"/dsh-storage-*)
cargo install --quiet --profile "$profile" --root crates --path dsh-[0-9]* \
  --config "patch.crates-io.dsh-storage.path='$storage'"
main_job "$scratch/crates/bin/dsh"

git init --quiet --bare repository
in_repository() { git --git-dir "$scratch/repository" --work-tree "$checkout" "$@"; }
in_repository add --all
in_repository -c user.name=packages -c user.email=packages@example.com commit --quiet -m 'The checkout'
cargo install --quiet --locked --profile "$profile" --root git --git "file://$scratch/repository" dsh
main_job "$scratch/git/bin/dsh"
