resources: [job.yaml]
configMapGenerator:
  - name: multi-turn
    files: [lists.jsonl, quiz.py]
generatorOptions: {disableNameSuffixHash: true}
