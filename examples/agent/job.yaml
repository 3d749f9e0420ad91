# Trains an agent that is written on the `openai` client, on two CPU cores.
#   kubectl apply -k examples/agent
#   rljob run examples/agent/job.yaml --output runs/agent
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: agent
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    maxLength: 128
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  code: {configMap: agent}
  dataset: {source: train.jsonl}
  agent: {function: "agent:deliver", requirements: [openai]}
  rollout: {promptsPerStep: 4, samplesPerPrompt: 8, maxTokens: 1}  # each name is one token
  training: {steps: 12, learningRate: 0.001}
  evaluation:
    everySteps: 12
    datasets: [{name: test, source: test.jsonl}]  # about people who are not in train.jsonl
  sync: {maxStaleness: 1}
  inference: {gpus: 0}
  trainer: {gpus: 0}
