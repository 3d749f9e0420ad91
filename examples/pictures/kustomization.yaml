resources: [job.yaml]
configMapGenerator:
  - name: pictures
    files: [shapes.py, shapes.csv]
generatorOptions: {disableNameSuffixHash: true}
