# Teaches a vision model to name a colour in its first word, on two CPU cores.
#   kubectl apply -k examples/pictures
#   rljob run examples/pictures/job.yaml --output runs/pictures
apiVersion: rljob.dev/v1alpha1
kind: RLJob
metadata:
  name: pictures
spec:
  model:
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    dtype: float32
    maxLength: 128
    # One tile of 64 tokens for each picture, in place of 17.
    processorArgs: {do_image_splitting: false, size: {longest_edge: 512}}
  lora: {rank: 8, alpha: 16, targetModules: [q_proj, k_proj, v_proj, o_proj]}
  code: {configMap: pictures}
  dataset: {source: shapes.csv, answerColumn: colour, transform: "shapes:draw"}
  rewards:
    - {name: colour, builtin: exact, extract: '^\W*(\w+)', args: {ignoreCase: true}}
  rollout: {promptsPerStep: 4, samplesPerPrompt: 16, maxTokens: 1}
  training: {steps: 8, learningRate: 0.0005}
  sync: {maxStaleness: 1}
  inference: {gpus: 0}
  trainer: {gpus: 0}
