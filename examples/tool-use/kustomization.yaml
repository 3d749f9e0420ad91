resources: [job.yaml]
configMapGenerator:
  - name: tool-use
    files: [sums.jsonl, calculator.py]
generatorOptions: {disableNameSuffixHash: true}
