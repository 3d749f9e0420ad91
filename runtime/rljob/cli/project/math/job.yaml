# Teaches a model to solve word problems step by step, on two GPUs. It needs no code.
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
    maxLength: 1024  # prompt plus completion, in tokens
    chatTemplateArgs: {enable_thinking: false}
  dataset:
    # Or one from the hub: `source: openai/gsm8k`, `config: main` and `promptColumn: question`.
    source: train.jsonl  # {"prompt": "A depot has 37 crates of 48 jars ...", "answer": "1234"}
    systemPrompt: Solve the problem step by step, and put the final number in \boxed{}.
  rewards:
    - {name: correct, builtin: math}  # 1 if the final answer equals the row's, however it is written
  evaluation:
    everySteps: 10
    datasets: [{name: test, source: test.jsonl}]  # from the hub: `split: test` in place of `source`
  rollout: {promptsPerStep: 32, samplesPerPrompt: 8, maxTokens: 512}
  training: {steps: 50, learningRate: 0.00003}
  output: {saveRollouts: true}  # every sample, for `kubectl rljob samples`
  # If there is only one GPU, add `sharedGPU: {mode: TimeSlicing}`.
  inference: {replicas: 1, gpus: 1}
  trainer: {gpus: 1}
