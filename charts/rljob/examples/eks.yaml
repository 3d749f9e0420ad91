# Values for EKS. Each job's namespace needs a ServiceAccount `rljob` with an IAM role, through Pod
# Identity or IRSA, that may write to the bucket in storage.url. Both inject a token of their own.
podDefaults:
  all:
    metadata:
      annotations:
        karpenter.sh/do-not-disrupt: "true"
    spec:
      serviceAccountName: rljob
      nodeSelector:
        node.kubernetes.io/instance-type: p5.48xlarge
  sandbox: # it needs no GPU
    spec:
      nodeSelector:
        node.kubernetes.io/instance-type: null
placementTimeoutSeconds: 900 # a new GPU node takes minutes to join
