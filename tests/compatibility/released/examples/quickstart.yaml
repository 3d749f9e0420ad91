# Teaches a small model to name the last of three digits, on two CPU cores.
#   kubectl apply -k examples/quickstart
#   rljob run examples/quickstart/job.yaml --output runs/quickstart
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: quickstart
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    maxLength: 64
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  code: {configMap: quickstart}
  dataset: {source: train.jsonl, format: Raw}  # {"prompt": "List: 4 9 2. Last:", "answer": "2"}
  rewards:
    - {name: correct, builtin: exact}
  rollout: {promptsPerStep: 4, samplesPerPrompt: 8, maxTokens: 2}
  training: {steps: 12, learningRate: 0.001}
  sync: {maxStaleness: 1}
  inference: {replicas: 2, gpus: 0}
  trainer: {gpus: 0}
