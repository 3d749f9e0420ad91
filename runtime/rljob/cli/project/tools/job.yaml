# Teaches a model to price an order by calling a tool, on two GPUs.
#   kubectl rljob submit job.yaml          ships this folder, and starts the job
#   rljob run job.yaml --output runs/one   the same with no cluster
#   kubectl explain rljob.spec             every field
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: NAME
spec:
  model:
    name: Qwen/Qwen3.5-0.8B
    maxLength: 4096  # the tools' descriptions and all turns, in tokens
    chatTemplateArgs: {enable_thinking: false}
  dataset:
    source: train.jsonl  # {"prompt": "I want 3 of the lamp and ...", "prices": {...}, ...}
    systemPrompt: Look up each price with the tool, and put the total in \boxed{}.
  environment: {factory: "shop:Shop", maxTurns: 6}  # a turn without a call is the last
  rewards:
    - {name: correct, builtin: math}  # it sees the last turn
  evaluation:
    everySteps: 10
    datasets: [{name: test, source: test.jsonl}]
  rollout: {promptsPerStep: 16, samplesPerPrompt: 8, maxTokens: 192}  # tokens in one turn
  training: {steps: 50, learningRate: 0.00003}
  output: {saveRollouts: true}  # every episode, for `kubectl rljob samples`
  # If there is only one GPU, add `sharedGPU: {mode: TimeSlicing}`.
  inference: {replicas: 1, gpus: 1}
  trainer: {gpus: 1}
