# Trains an agent that books a call about a ticket, on two CPU cores.
#   kubectl rljob submit job.yaml          ships this folder, and starts the job
#   rljob run job.yaml --output runs/one   the same with no cluster
#   kubectl explain rljob.spec             every field
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: NAME
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct  # GPU: a stronger one, such as Qwen/Qwen3.5-0.8B
    dtype: float32                             # GPU: bfloat16
    maxLength: 256                             # the whole conversation, in tokens
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  dataset:
    source: train.jsonl  # {"prompt": "Anna passed the ticket to Tom.", "answer": "Tom", ...}
  agent:
    function: "agent:book_call"  # or a program: command: [python, agent.py]
    requirements: [openai]       # what pip installs for it
  evaluation:
    everySteps: 6
    datasets: [{name: test, source: test.jsonl}]  # about other people
  # maxTokens limits each call. Here each name and each day is one token: raise it for your task.
  rollout: {promptsPerStep: 4, samplesPerPrompt: 8, maxTokens: 1}
  # GPU: about 32 prompts a step, and hundreds of steps at a learning rate near 0.00001.
  training: {steps: 12, learningRate: 0.001}
  sync: {maxStaleness: 1}
  output: {saveRollouts: true}  # every episode, for `kubectl rljob samples`
  # GPU: set both `gpus` to 1. If there is only one, add `sharedGPU: {mode: TimeSlicing}`.
  inference: {replicas: 1, gpus: 0}
  trainer: {gpus: 0}
