apiVersion: v2
name: rljob
description: RL post-training of language models as one Kubernetes object
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
