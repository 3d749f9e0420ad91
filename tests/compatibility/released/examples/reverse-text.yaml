# Reverses text character by character, on two GPUs. A transform works out each row's answer.
#   kubectl apply -k examples/reverse-text
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: reverse-text
spec:
  model: {name: PrimeIntellect/Qwen3-0.6B-Reverse-Text-SFT, maxLength: 1024}
  lora: {rank: 8, alpha: 32}
  code: {configMap: reverse-text}
  dataset:
    source: PrimeIntellect/Reverse-Text-RL
    # The wording of Prime Intellect's own reverse-text task.
    systemPrompt: Reverse the text character-by-character. Put your answer in <reversed_text> tags.
    transform: data:add_answer
  rewards:
    - {name: similar, builtin: similarity, extract: "<reversed_text>(.*?)</reversed_text>"}
  rollout: {promptsPerStep: 8, samplesPerPrompt: 16, maxTokens: 128}
  training: {steps: 20, learningRate: 0.00005}
