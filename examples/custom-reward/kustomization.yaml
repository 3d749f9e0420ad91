resources: [job.yaml]
configMapGenerator:
  - name: custom-reward
    files: [puzzles.csv, rewards.py]
generatorOptions: {disableNameSuffixHash: true}
