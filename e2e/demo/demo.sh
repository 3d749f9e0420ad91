#!/usr/bin/env bash
# Trains the quickstart on a throwaway cluster, or with no cluster where none can run.
. "$(dirname "$0")/../../hack/common.sh"
cd "$ROOT"

export CLUSTER=demo PATH=$ROOT/.venv/bin:$PATH
cluster=e2e/cluster/cluster.sh
overlay=e2e/demo/cpu
[[ ! ${GPU:-} ]] || overlay=e2e/demo/gpu
kubectl() { $cluster run kubectl "$@"; }

# The Docker-free cluster has no route to the hub, so all jobs there get the nodes' model cache.
offline_values() {
  local name
  cat <<YAML
podDefaults:
  all:
    spec:
      volumes: [{name: demo-models, hostPath: {path: "$1"}}]
      containers:
YAML
  for name in vllm trainer; do
    cat <<YAML
        - name: $name
          volumeMounts: [{name: demo-models, mountPath: /demo-models}]
          env: [{name: HF_HUB_CACHE, value: /demo-models}, {name: HF_HUB_OFFLINE, value: "1"}]
YAML
  done
}

on_a_cluster() {
  local models values='{}' outcome=0
  trap 'echo "Remove the cluster with: make demo-down" >&2' EXIT
  if kubectl get --raw /readyz >/dev/null 2>&1; then
    log "the cluster of an earlier demo is still up"
    $cluster load
  else
    $cluster down
    $cluster up
  fi

  log "helm install rljob charts/rljob"
  models=$($cluster run printenv E2E_MODELS)
  [[ $driver != bare ]] || values=$(offline_values "$models")
  # shellcheck disable=SC2016
  quietly $cluster run sh -c 'helm upgrade --install rljob charts/rljob --values "$E2E_VALUES" \
    --values - --namespace rljob-system --create-namespace --wait' <<<"$values"
  sed -e s/NAMESPACE/default/ -e "s|FOLDER|$models|" e2e/demo/models.yaml |
    quietly kubectl apply -f -
  quietly kubectl wait pvc/models --for=jsonpath='{.status.phase}'=Bound --timeout=2m

  log "kubectl apply -k $overlay"
  quietly kubectl delete rljob quickstart --ignore-not-found --cascade=foreground
  kubectl apply -k $overlay
  log "kubectl rljob watch quickstart"
  kubectl rljob watch quickstart || outcome=$?
  trap - EXIT
  cat <<TEXT

The cluster is still up. \`make shell\` gives you a shell in which kubectl and helm reach it.
Look at this run there:
  kubectl get rljobs
  kubectl rljob samples quickstart
  kubectl rljob report quickstart --output runs/quickstart.html
  kubectl rljob export quickstart --output runs/quickstart-adapter
Or train on a reward of your own:
  kubectl rljob init runs/mine    # then edit runs/mine/rewards.py
  kubectl rljob submit runs/mine/job.yaml
  kubectl rljob watch mine
\`make demo-down\` removes the cluster. \`make clean-cache\` also removes all that was downloaded.
TEXT
  return "$outcome"
}

with_no_cluster() {
  local manifest=examples/quickstart/job.yaml output
  output=runs/demo-$(date +%Y%m%d-%H%M%S)
  [[ -x .venv/bin/vllm ]] || die "vLLM cannot run here either; \`make install\` says why"
  if [[ ${GPU:-} ]]; then
    has_gpu || die "GPU=1 was given, but nvidia-smi finds no GPU"
    mkdir -p runs
    cp -r examples/quickstart "$output.task"
    manifest=$output.task/job.yaml
    sed -i -e 's/gpus: 0/gpus: 1/; s/float32/bfloat16/' \
      -e '$a\  sharedGPU: {mode: TimeSlicing}' "$manifest"
  fi
  hack/model.sh
  log "rljob run $manifest --output $output"
  rljob run "$manifest" --output "$output"
  cat <<TEXT

Look at this run:
  .venv/bin/rljob samples $output
  .venv/bin/rljob report $output --output $output.html
Or train on a reward of your own:
  .venv/bin/rljob init runs/mine    # then edit runs/mine/rewards.py
  .venv/bin/rljob run runs/mine/job.yaml --output runs/mine/first
Nothing is left running. Delete runs/ when done; \`make clean-cache\` removes all that was downloaded.
TEXT
}

status=0
driver=$($cluster which) || status=$?
case $status:$driver in
  0:kind) log "Docker runs here, so the demo uses kind"; on_a_cluster ;;
  0:bare) log "kind cannot run here, so the demo uses the Docker-free cluster"; on_a_cluster ;;
  3:) log "so the demo uses \`rljob run\`: the same processes with no cluster"; with_no_cluster ;;
  *) exit "$status" ;;
esac
