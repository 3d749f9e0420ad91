# The quickstart, with its model read from a claim: the demo's cluster may have no route to the hub.
resources: [../../../examples/quickstart]
patches:
  - target: {kind: RLJob}
    patch: |
      - {op: add, path: /spec/model/cache, value: {claimName: models}}
      - {op: add, path: /spec/env, value: [{name: HF_HUB_OFFLINE, value: "1"}]}
