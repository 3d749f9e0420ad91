# The same on a GPU, which the replicas and the trainer share.
resources: [../cpu]
patches:
  - target: {kind: RLJob}
    patch: |
      - {op: replace, path: /spec/model/dtype, value: bfloat16}
      - {op: replace, path: /spec/inference/gpus, value: 1}
      - {op: replace, path: /spec/trainer/gpus, value: 1}
      - {op: add, path: /spec/sharedGPU, value: {mode: TimeSlicing}}
