# The numbers game, scored by your own functions, on two GPUs.
#   kubectl apply -k examples/custom-reward
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: custom-reward
spec:
  model:
    name: Qwen/Qwen3.5-0.8B
    maxLength: 1024
    chatTemplateArgs: {enable_thinking: false}
  code: {configMap: custom-reward}
  dataset:
    source: puzzles.csv
    answerColumn: solution  # no reward needs it, but `rljob validate` tries it
    systemPrompt: >-
      Use each number once, with + - * / and brackets. Try some ways, then end with the
      expression alone, like <answer>(1 + 2) * 3</answer>.
  rewards:
    - {name: correct, function: "rewards:correct", extract: "<answer>(.*?)</answer>"}
    - {name: tidy, function: "rewards:tidy", weight: 0.1}
    - {name: short, builtin: length, args: {target: 256}, weight: 0.1}
  rollout: {promptsPerStep: 16, samplesPerPrompt: 16, maxTokens: 512}
  training: {steps: 100, learningRate: 0.00003}
