# Values for GKE. Each job's namespace needs a ServiceAccount `rljob` that Workload Identity
# Federation lets write to the bucket in storage.url.
podDefaults:
  all:
    spec:
      serviceAccountName: rljob
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-h100-80gb
        iam.gke.io/gke-metadata-server-enabled: "true"
  sandbox: # it needs no GPU
    spec:
      nodeSelector:
        cloud.google.com/gke-accelerator: null
placementTimeoutSeconds: 900 # a new GPU node takes minutes to join
