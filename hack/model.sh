#!/usr/bin/env bash
# usage: model.sh [FOLDER]
# Downloads the quickstart's model to the user's Hugging Face cache. With FOLDER, it also makes that
# a hub cache that holds just this model, for pods to mount.
. "$(dirname "$0")/common.sh"

[[ -t 2 ]] || export HF_HUB_DISABLE_PROGRESS_BARS=1
snapshot=$("$ROOT/.venv/bin/python" - <<'PYTHON'
from huggingface_hub import snapshot_download

from rljob.models import hub
from rljob.api.training import Model

model = Model(name="HuggingFaceTB/SmolLM2-135M-Instruct")
print(snapshot_download(
    model.name,
    revision=hub.resolve(model),  # as a job does: a mirror's index may name another commit
    allow_patterns=["*.json", "*.safetensors", "*.txt"],
    ignore_patterns=["onnx/*", "runs/*"],
))
PYTHON
)
[[ ${1:-} ]] || exit 0
repository=${snapshot%/snapshots/*}
copy=$1/${repository##*/}
mkdir -p "$copy/snapshots"
cp -rL "$snapshot" "$copy/snapshots/"
cp -r "$repository/refs" "$copy/"
chmod -R a+rwX "$1"
