# Arithmetic too hard to do in one's head, with a calculator, on two GPUs.
#   kubectl apply -k examples/tool-use
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: tool-use
spec:
  model:
    name: Qwen/Qwen3.5-0.8B
    chatTemplateArgs: {enable_thinking: false}
  code: {configMap: tool-use}
  dataset:
    source: sums.jsonl
    systemPrompt: Work it out with the tools, one step at a time, and then submit the result.
  environment: {factory: "calculator:Calculator", maxTurns: 6}
  rollout: {promptsPerStep: 16, samplesPerPrompt: 8, maxTokens: 192}
  training: {steps: 50, learningRate: 0.00003}
