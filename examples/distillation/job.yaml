# Teaches a small model to answer as a larger one does, with no reward, on two CPU cores.
#   kubectl apply -k examples/distillation
#   rljob run examples/distillation/job.yaml --output runs/distillation
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: distillation
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    maxLength: 96
  lora: {rank: 8, alpha: 16}
  code: {configMap: distillation}
  dataset: {source: train.jsonl, systemPrompt: Be helpful.}  # {"prompt": "What is 7 times 3?"}
  teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct, gpus: 0}
  rollout: {promptsPerStep: 16, samplesPerPrompt: 1, maxTokens: 16}
  training: {steps: 32, learningRate: 0.001, schedule: Linear}
  evaluation:
    everySteps: 32
    datasets: [{name: test, source: test.jsonl, temperature: 1, samplesPerPrompt: 4}]
  sync: {maxStaleness: 0}
  inference: {gpus: 0}
  trainer: {gpus: 0}
