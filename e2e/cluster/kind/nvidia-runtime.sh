#!/usr/bin/env bash
# Runs inside a kind node that Docker gave GPUs to, so that its containerd can pass them on to pods.
set -euo pipefail

repository=https://nvidia.github.io/libnvidia-container
key=/usr/share/keyrings/nvidia-container-toolkit.asc
curl -fsSL $repository/gpgkey -o $key
echo "deb [signed-by=$key] $repository/stable/deb/\$(ARCH) /" >/etc/apt/sources.list.d/nvidia.list
apt-get update </dev/null
apt-get install -y nvidia-container-toolkit </dev/null

nvidia-ctk runtime configure --runtime=containerd --config-source=command --set-as-default
systemctl restart containerd

# Before 1.19 the host's toolkit covers this folder, and the node's own then cannot read it.
if mountpoint -q /proc/driver/nvidia; then umount -R /proc/driver/nvidia; fi
