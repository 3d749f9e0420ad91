# Grade-school maths with Qwen3.5-0.8B, on three GPUs. It needs no code.
#   kubectl apply -f examples/gsm8k/job.yaml
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: gsm8k
spec:
  model:
    name: Qwen/Qwen3.5-0.8B
    maxLength: 1024
    chatTemplateArgs: {enable_thinking: false}
  dataset:
    source: openai/gsm8k
    config: main
    promptColumn: question
    systemPrompt: Solve the problem step by step, and put the final number in \boxed{}.
  rewards:
    - {name: correct, builtin: math}  # it reads the answer after GSM8K's "####"
  rollout: {promptsPerStep: 32, samplesPerPrompt: 8, maxTokens: 512}
  training: {steps: 100, learningRate: 0.00003}
  evaluation:
    everySteps: 20
    datasets: [{name: test, split: test, maxPrompts: 500}]
  inference: {replicas: 2}
