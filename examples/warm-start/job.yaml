# Teaches a format by demonstration, and then the right answer by RL, on two CPU cores.
#   kubectl apply -k examples/warm-start
#   rljob run examples/warm-start/job.yaml --output runs/warm-start
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: warm-start
spec:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: float32
    maxLength: 64
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  code: {configMap: warm-start}
  dataset: {source: train.jsonl, format: Raw}  # {"prompt": "List: 4 9 2. Last:", "answer": "2"}
  rewards:  # without the warm start, the model never writes these tags
    - {name: correct, builtin: exact, extract: "<answer>(.*)</answer>"}
  warmStart:  # the demonstrations have the tags, but name any digit of the list
    dataset: {source: demos.jsonl}
    steps: 20
    batchSize: 6
    learningRate: 0.002
  rollout: {promptsPerStep: 4, samplesPerPrompt: 8, maxTokens: 10}
  training: {steps: 20, learningRate: 0.0005}
  evaluation:
    everySteps: 20
    datasets: [{name: test, source: test.jsonl, temperature: 1}]
  sync: {maxStaleness: 0}
  inference: {gpus: 0}
  trainer: {gpus: 0}
