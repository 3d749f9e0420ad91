resources: [job.yaml]
configMapGenerator:
  - name: distillation
    files: [train.jsonl, test.jsonl]
generatorOptions: {disableNameSuffixHash: true}
