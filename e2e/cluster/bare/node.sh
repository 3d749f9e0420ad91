#!/usr/bin/env bash
# usage: node.sh NUMBER
# Process 1 of one node's namespaces: containerd, kubelet and kube-proxy.
. "$(dirname "$0")/../../../hack/common.sh"
. "$ROOT/e2e/cluster/addresses.sh"
[[ $$ == 1 ]] || die "only cluster.sh starts this, in new namespaces"

number=$1 name=node$1 address=$(node_address "$1") folder=$STATE/node$1
mkdir -p "$folder"/{lib,log,cni,sysctl}
hostname "$name"

isolate_files() {
  # Paths that kubelet, containerd and the network plugins hard-code.
  mount --bind "$folder/lib" /var/lib
  mount --bind "$folder/log" /var/log
  mount -t tmpfs tmpfs /run

  # A read-only /sys, and cgroup mounts whose root is this node's own subtree.
  local controllers controller options
  controllers=$(awk '$3 == "cgroup" { n = split($2, p, "/"); print p[n] }' /proc/mounts)
  umount -R /sys
  mount -t sysfs -o ro sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  for controller in $controllers; do
    options=${controller/#systemd/none,name=systemd}
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$options" cgroup "/sys/fs/cgroup/$controller"
  done

  # Only net/ is this node's own. Kubelet insists on six values that belong to the whole machine,
  # so it is shown plain files that hold them.
  local setting file
  mount --bind /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,ro /proc/sys
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$folder/sysctl/$(basename "${setting%=*}")
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared / # within this node only: unshare made every mount private first
}

join_network() {
  local i
  retry 60 ip link show eth0 # cluster.sh plugs it in
  ip link set lo up
  ip addr add "$address/24" dev eth0
  ip link set eth0 up
  for i in $(seq "$NODES"); do
    [[ $i == "$number" ]] || ip route add "$(node_pod_range "$i")" via "$(node_address "$i")"
  done
  ip route add "$SERVICE_RANGE" dev eth0 # with no route at all, a packet fails before its DNAT
  sysctl -q net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
}

isolate_files
join_network

cat >"$folder/cni/10-bridge.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "$(node_pod_range "$number")"}]]}
}]}
JSON
cat >"$folder/containerd.toml" <<TOML
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:local"
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "$folder/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "$folder/container.json"
TOML
# What every container starts from: the defaults, and the cached libraries (see base.Dockerfile).
cat >"$folder/container.json" <<JSON
{"ociVersion": "1.0.2", "root": {"path": "rootfs"}, "process": {"cwd": "/", "capabilities": {}},
 "linux": {
  "resources": {"devices": [{"allow": false, "access": "rwm"}]},
  "namespaces": [{"type": "pid"}, {"type": "ipc"}, {"type": "uts"}, {"type": "mount"}, {"type": "network"}]},
 "mounts": [
  {"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "noexec", "nodev"]},
  {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755", "size=64m"]},
  {"destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": ["newinstance", "ptmxmode=0666"]},
  {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["nosuid", "noexec", "nodev", "ro"]},
  {"destination": "/opt/libraries", "type": "bind", "source": "$LIBRARIES", "options": ["bind", "ro"]}]}
JSON
cat >"$folder/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: "$STATE/pki/ca.crt"}}
tlsCertFile: "$STATE/pki/$name.crt"
tlsPrivateKeyFile: "$STATE/pki/$name.key"
clusterDNS: [$HUB_ADDRESS]
clusterDomain: cluster.local
resolvConf: ""
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
volumePluginDir: /var/lib/kubelet/flex
nodeLeaseDurationSeconds: 16 # renewed at a quarter of this
# The disk is shared, and a collected image could not be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", nodefs.inodesFree: "0%", imagefs.available: "0%"}
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
featureGates: {KubeletCrashLoopBackOffMax: true}
YAML
cat >"$folder/proxy.yaml" <<YAML
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$STATE/proxy.kubeconfig"}
mode: iptables
clusterCIDR: $POD_RANGE
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s} # machine-wide
YAML

containerd --config "$folder/containerd.toml" >"$STATE/logs/$name-containerd.log" 2>&1 &
retry 60 test -S /run/containerd/containerd.sock
retry 240 test -e "$STATE/ready"
kubelet --config "$folder/kubelet.yaml" --kubeconfig "$STATE/$name.kubeconfig" \
  --node-ip "$address" >"$STATE/logs/$name-kubelet.log" 2>&1 &
kube-proxy --config "$folder/proxy.yaml" >"$STATE/logs/$name-proxy.log" 2>&1 &
wait
