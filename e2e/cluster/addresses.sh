# shellcheck shell=bash disable=SC2034
# The Docker-free cluster's addresses. They exist only inside its own network namespaces.
HUB_ADDRESS=10.200.0.1
POD_RANGE=10.244.0.0/16
SERVICE_RANGE=10.96.0.0/16
API_SERVICE=10.96.0.1

node_address() { echo "10.200.0.1$1"; }
node_pod_range() { echo "10.244.$1.0/24"; }
