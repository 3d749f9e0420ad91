resources: [job.yaml]
configMapGenerator:
  - name: agent
    files: [train.jsonl, test.jsonl, agent.py]
generatorOptions: {disableNameSuffixHash: true}
