resources: [job.yaml]
configMapGenerator:
  - name: reverse-text
    files: [data.py]
generatorOptions: {disableNameSuffixHash: true}
