apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: released
spec:
  model: {name: example/tiny, dtype: float32, maxLength: 64}
  lora: {rank: 2}
  dataset: {source: train.jsonl, format: Raw}
  environment: {factory: "game:Game", args: {bonus: 0.25}, maxTurns: 2, processes: 1}
  rewards: [{name: high, function: "game:high", concurrency: 1}]
  rollout: {promptsPerStep: 2, samplesPerPrompt: 4, maxTokens: 4}
  training: {steps: 6, learningRate: 0.003, seed: 7}
  sync: {maxStaleness: 0}
  evaluation:
    everySteps: 3
    datasets: [{name: test, source: test.jsonl}]
  checkpoint: {keep: 1}
  output: {saveRollouts: true}
  inference: {gpus: 0}
  trainer: {gpus: 0}
