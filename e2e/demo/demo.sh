#!/usr/bin/env bash
# Trains the quickstart on a throwaway cluster, or with no cluster where none can run.
. "$(dirname "$0")/../../hack/common.sh"
cd "$ROOT"

export CLUSTER=demo
cluster=e2e/cluster/cluster.sh
overlay=e2e/demo/cpu
[[ ! ${GPU:-} ]] || overlay=e2e/demo/gpu
kubectl() { $cluster run kubectl "$@"; }

# Prints the job's row and message when either changes, and every 15 seconds, until it finishes.
follow() {
  local table message now shown='' at=0
  kubectl get rljob quickstart -o name >/dev/null
  printf '%-8s %-10s %-6s %-7s %-9s %s\n' TIME PHASE STEP REWARD TOKENS/S INFERENCE
  while :; do
    table=$(kubectl get rljob quickstart -o jsonpath="$(printf '{.status.%s}|' \
      phase progress reward throughput.tokensPerSecond inference.summary){.status.message}")
    IFS='|' read -r phase step reward speed replicas message <<<"$table"
    now=$(printf '%-10s %-6s %-7.5s %-9s %-9s %s' \
      "${phase:-Pending}" "$step" "$reward" "$speed" "$replicas" "$message")
    if [[ $now != "$shown" ]] || ((SECONDS - at >= 15)); then
      printf '%(%T)T %s\n' -1 "$now"
      shown=$now at=$SECONDS
    fi
    [[ $phase != Succeeded && $phase != Failed ]] || break
    sleep 1
  done
}

on_a_cluster() {
  local models
  trap 'echo "Remove the cluster with: make demo-down" >&2' EXIT
  if kubectl get --raw /readyz >/dev/null 2>&1; then
    log "the cluster of an earlier demo is still up"
    $cluster load
  else
    $cluster down
    $cluster up
  fi

  log "helm install rljob charts/rljob"
  # shellcheck disable=SC2016
  quietly $cluster run sh -c 'helm upgrade --install rljob charts/rljob --values "$E2E_VALUES" \
    --namespace rljob-system --create-namespace --wait'
  models=$($cluster run printenv E2E_MODELS)
  sed -e s/NAMESPACE/default/ -e "s|FOLDER|$models|" e2e/demo/models.yaml |
    quietly kubectl apply -f -
  quietly kubectl wait pvc/models --for=jsonpath='{.status.phase}'=Bound --timeout=2m

  log "kubectl apply -k $overlay"
  quietly kubectl delete rljob quickstart --ignore-not-found --cascade=foreground
  kubectl apply -k $overlay
  follow
  trap - EXIT
  cat <<TEXT

The cluster is still up. \`make shell\` gives you a shell in which kubectl and helm reach it. Try:
  kubectl describe rljob quickstart
  kubectl explain rljob.spec
  kubectl delete rljob quickstart && kubectl apply -k $overlay && kubectl get rljobs --watch
\`make demo-down\` removes the cluster. \`make clean-cache\` also removes all that was downloaded.

\$ kubectl get rljobs
TEXT
  kubectl get rljobs
  [[ $phase == Succeeded ]]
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
  PATH=$ROOT/.venv/bin:$PATH rljob run "$manifest" --output "$output"
  cat <<TEXT

The adapter, checkpoints and metrics.jsonl are in $output. To try a change, edit a copy of
$manifest and give it to \`.venv/bin/rljob run\`.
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
