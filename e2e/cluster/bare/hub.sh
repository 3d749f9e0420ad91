#!/usr/bin/env bash
# Process 1 of the hub's namespaces: the nodes' bridge, the control plane and DNS.
. "$(dirname "$0")/../../../hack/common.sh"
. "$ROOT/e2e/cluster/addresses.sh"
[[ $$ == 1 ]] || die "only cluster.sh starts this, in new namespaces"

ip link set lo up
ip link add br0 type bridge
ip addr add "$HUB_ADDRESS/24" dev br0
ip link set br0 up
for i in $(seq "$NODES"); do ip route add "$(node_pod_range "$i")" via "$(node_address "$i")"; done

ADDRESS=$HUB_ADDRESS "$ROOT/e2e/cluster/control-plane.sh" "$STATE" &
retry 240 test -e "$STATE/ready"

# Without the second zone, a missing name would be a temporary failure and not "not known".
cat >"$STATE/Corefile" <<CONF
cluster.local:53 in-addr.arpa:53 {
  bind $HUB_ADDRESS
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig $STATE/admin.kubeconfig rljob
    pods insecure
    ttl 1
  }
}
.:53 {
  bind $HUB_ADDRESS
  template ANY ANY {
    rcode NXDOMAIN
  }
}
CONF
coredns -conf "$STATE/Corefile" >"$STATE/logs/coredns.log" 2>&1 &
wait
