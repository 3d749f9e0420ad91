resources: [job.yaml]
configMapGenerator:
  - name: warm-start
    files: [demos.jsonl, train.jsonl, test.jsonl]
generatorOptions: {disableNameSuffixHash: true}
