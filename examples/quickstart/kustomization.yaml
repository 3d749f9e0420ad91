resources: [job.yaml]
configMapGenerator:
  - name: quickstart
    files: [train.jsonl, test.jsonl]
generatorOptions: {disableNameSuffixHash: true}
