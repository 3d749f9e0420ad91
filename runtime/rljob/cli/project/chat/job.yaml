# Teaches a small model to answer from a conversation, rightly and briefly, on two CPU cores.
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
    maxLength: 256                             # prompt plus completion, in tokens
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  dataset:
    source: train.jsonl  # {"prompt": [{"role": "user", "content": "..."}, ...], "answer": "Rome"}
    systemPrompt: Be brief.
  rewards:  # summed by weight
    - {name: correct, function: "rewards:correct"}
    - {name: brief, builtin: length, args: {target: 4}, weight: 0.2}
  evaluation:
    everySteps: 4
    datasets: [{name: test, source: test.jsonl, passOn: correct}]  # about other cities
  # GPU: about 32 prompts a step, and as many tokens as an answer needs.
  rollout: {promptsPerStep: 4, samplesPerPrompt: 8, maxTokens: 12}
  # GPU: hundreds of steps, at a learning rate near 0.00001.
  training: {steps: 16, learningRate: 0.001}
  sync: {maxStaleness: 1}
  output: {saveRollouts: true}  # every sample, for `kubectl rljob samples`
  # GPU: set both `gpus` to 1. If there is only one, add `sharedGPU: {mode: TimeSlicing}`.
  inference: {replicas: 1, gpus: 0}
  trainer: {gpus: 0}
