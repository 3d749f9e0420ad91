# A quiz of two turns, on two CPU cores.
#   kubectl apply -k examples/multi-turn
#   rljob run examples/multi-turn/job.yaml --output runs/multi-turn
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: multi-turn
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    maxLength: 64
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  code: {configMap: multi-turn}
  dataset: {source: lists.jsonl, format: Raw}
  environment: {factory: "quiz:Quiz", maxTurns: 2}
  rollout: {promptsPerStep: 4, samplesPerPrompt: 8, maxTokens: 2}
  training: {steps: 16, learningRate: 0.001}
  sync: {maxStaleness: 1}
  inference: {gpus: 0}
  trainer: {gpus: 0}
