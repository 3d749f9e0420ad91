# NVIDIA's device plugin. Time slicing offers each GPU four times, so that one is enough for a job
# with `sharedGPU: {mode: TimeSlicing}`.
apiVersion: v1
kind: ConfigMap
metadata: {name: nvidia-device-plugin, namespace: kube-system}
data:
  config.yaml: |
    version: v1
    sharing:
      timeSlicing:
        resources:
          - {name: nvidia.com/gpu, replicas: 4}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: nvidia-device-plugin, namespace: kube-system}
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/name: nvidia-device-plugin}
  template:
    metadata: {labels: *labels}
    spec:
      nodeSelector: {nvidia.com/gpu.present: "true"}
      priorityClassName: system-node-critical
      containers:
        - name: plugin
          image: nvcr.io/nvidia/k8s-device-plugin:v0.19.2
          env: [{name: CONFIG_FILE, value: /config/config.yaml}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: sockets, mountPath: /var/lib/kubelet/device-plugins}
            - {name: config, mountPath: /config}
      volumes:
        - {name: sockets, hostPath: {path: /var/lib/kubelet/device-plugins}}
        - {name: config, configMap: {name: nvidia-device-plugin}}
