# Generated from runtime/rljob/api by `make crds`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rljobs.rljob.dev
spec:
  group: rljob.dev
  scope: Namespaced
  names:
    kind: RLJob
    plural: rljobs
    singular: rljob
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Step
      type: string
      jsonPath: .status.progress
      priority: 0
    - name: Reward
      type: number
      jsonPath: .status.reward
      priority: 0
    - name: Tokens/s
      type: integer
      jsonPath: .status.throughput.tokensPerSecond
      priority: 0
    - name: Inference
      type: string
      jsonPath: .status.inference.summary
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 1
    - name: Submitter
      type: string
      jsonPath: .status.submitter
      priority: 1
    - name: GPU-Hours
      type: number
      jsonPath: .status.usage.gpuHours
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.inference.replicas
        statusReplicasPath: .status.inference.replicas
        labelSelectorPath: .status.inference.selector
    schema:
      openAPIV3Schema:
        description: One RL post-training run of a language model.
        type: object
        required:
        - spec
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 42 && self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
          message: metadata.name must be at most 42 lower-case letters, digits and hyphens, start with
            a letter and not end with a hyphen
        - rule: '!oldSelf.?status.?admission.?admitted.orValue(false) || self.spec.suspend || self.spec.trainer.replicas
            == oldSelf.spec.trainer.replicas && self.spec.trainer.gpus == oldSelf.spec.trainer.gpus'
          message: 'the queue has admitted the trainer at its present size: to change trainer.replicas
            or trainer.gpus, also set suspend to true, and then resume the job to queue it again'
          fieldPath: .spec.trainer
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to train, and where.
            type: object
            required:
            - model
            - training
            x-kubernetes-validations:
            - rule: (size(self.rewards) > 0 || has(self.environment) || has(self.agent)) || has(self.teacher)
                || !(self.training.steps > 0 || has(self.evaluation))
              message: rewards is required, unless there is an environment or an agent or a teacher
            - rule: self.training.steps > 0 || has(self.warmStart) || has(self.evaluation)
              message: training.steps must be at least 1, unless there is a warmStart or an evaluation
            - rule: '!(has(self.evaluation) && self.evaluation.standalone) || (self.training.steps ==
                0 && !has(self.warmStart) && !self.sync.verify && self.trainer.gpus == 0 && self.trainer.replicas
                == 1)'
              message: 'evaluation.standalone has no learner, so it needs training.steps: 0, no warmStart,
                sync.verify: false, trainer.gpus: 0 and trainer.replicas: 1'
            - rule: self.training.steps == 0 || has(self.dataset.source) || has(self.dataset.mix)
              message: dataset needs a source or a mix, unless training.steps is 0
            - rule: has(self.dataset.source) || !has(self.evaluation) || self.evaluation.datasets.all(d,
                has(d.source))
              message: each of evaluation.datasets needs a source, as dataset has none
            - rule: '!has(self.dataset.mix) || self.dataset.mix.all(d, !has(d.rewards) || d.rewards.all(n,
                self.rewards.exists(r, r.name == n)) && (size(d.rewards) > 0 || has(self.environment)
                || has(self.agent) || has(self.teacher)))'
              message: dataset.mix[].rewards must be names of rewards, and may be empty only with an environment,
                an agent or a teacher
            - rule: '!has(self.evaluation) || self.evaluation.datasets.all(d, !has(d.rewards) || d.rewards.all(n,
                self.rewards.exists(r, r.name == n)) && (size(d.rewards) > 0 || has(self.environment)
                || has(self.agent) || has(self.teacher)))'
              message: evaluation.datasets[].rewards must be names of rewards, and may be empty only with
                an environment, an agent or a teacher
            - rule: self.rollout.samplesPerPrompt > 1 || !(size(self.rewards) > 0 || has(self.environment)
                || has(self.agent)) || has(self.training.advantage.__function__)
              message: rollout.samplesPerPrompt must be at least 2, as a reward is measured against the
                others of its group
            - rule: '!has(self.evaluation) || has(self.environment) || has(self.agent) || self.evaluation.datasets.all(d,
                d.temperature > 0.0 || (has(d.rewards) ? size(d.rewards) : size(self.rewards)) > 0)'
              message: with no rewards, evaluation measures only teacherKL, which needs a temperature
                over 0 in each of evaluation.datasets
            - rule: '!has(self.teacher) || (!self.rollout.refill && self.dataset.curriculum == ''Uniform'')'
              message: with a teacher every group teaches something, so rollout.refill and an Adaptive
                dataset.curriculum would do nothing
            - rule: has(self.rollout.topK) || !has(self.rollout.topP) || self.rollout.topP == 1.0 || !has(self.evaluation)
                || self.evaluation.datasets.all(d, d.temperature == 0.0 || has(d.topK) || !has(d.topP)
                || d.topP < 1.0)
              message: 'with rollout.topP, replicas send every token that they could have sampled, so
                an evaluation set with topP: 1 needs a topK'
            - rule: '!has(self.agent) || !has(self.environment)'
              message: a job takes agent or environment, not both
            - rule: '!has(self.agent) || self.rewards.all(r, r.name != ''agent'')'
              message: the name agent is kept for the agent's own reward
            - rule: self.rewards.all(a, self.rewards.exists_one(b, a.name == b.name))
              message: each of rewards needs a name of its own
            - rule: '!has(self.evaluation) || self.evaluation.datasets.all(d, !has(d.passOn) || self.rewards.exists(r,
                r.name == d.passOn) || (d.passOn == ''environment'' && has(self.environment)) || (d.passOn
                == ''agent'' && has(self.agent)))'
              message: evaluation.datasets[].passOn must be the name of one of rewards, or `environment`
                or `agent` if there is one
            - rule: self.training.weights != 'Full' || !has(self.lora.initFrom)
              message: 'lora.initFrom does nothing with training.weights: Full. Merge the adapter into
                its base model, and name the result in model.name'
            - rule: self.training.updatesPerStep <= self.rollout.promptsPerStep
              message: training.updatesPerStep must not exceed rollout.promptsPerStep
            - rule: (oldSelf.hasValue() && oldSelf.value().routerReplay.enabled == self.routerReplay.enabled
                && oldSelf.value().inference.args == self.inference.args) || !self.routerReplay.enabled
                || self.inference.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --decode-context-parallel-size
                -dcp --no-enable-prefix-caching --disable-prefix-caching --kv-transfer-config'.indexOf('
                ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
              message: 'routerReplay cannot work with context parallelism, without prefix caching, or
                with KV transfer: inference.args must not set --decode-context-parallel-size, -dcp, --no-enable-prefix-caching,
                --disable-prefix-caching, --kv-transfer-config'
              optionalOldSelf: true
            - rule: self.sync.verify || self.inference.args.all(arg, !arg.matches('^-[-_A-Za-z]') || '
                --lora-target-modules'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                '-')) < 0)
              message: inference.args may set --lora-target-modules only with sync.verify
            - rule: '!has(self.sharedGPU) || (self.inference.gpus == 1 && (self.trainer.gpus == 1 || (has(self.evaluation)
                && self.evaluation.standalone)))'
              message: sharedGPU needs inference.gpus and trainer.gpus to be 1
            - rule: '!has(self.sharedGPU) || !has(self.teacher) || has(self.teacher.baseURL) || self.teacher.gpus
                == 0'
              message: 'sharedGPU leaves no room for a teacher: set teacher.gpus to 0, or run the teacher
                elsewhere and give teacher.baseURL'
            - rule: '!has(self.sharedGPU) || !has(self.inference.autoscale)'
              message: inference.autoscale cannot work with sharedGPU, where more replicas bring no more
                GPU
            - rule: '!has(self.sharedGPU) || self.trainer.replicas == 1'
              message: sharedGPU needs trainer.replicas to be 1
            - rule: '!has(self.sharedGPU) || !has(self.inference.gpuMemoryFraction) || self.inference.gpuMemoryFraction
                * double(self.inference.replicas) <= 0.9'
              message: with sharedGPU, inference.gpuMemoryFraction times inference.replicas must not exceed
                0.9, or nothing is left for the trainer
            - rule: self.model == oldSelf.model
              message: 'model is immutable: create a new RLJob'
              fieldPath: .model
            - rule: self.lora == oldSelf.lora
              message: 'lora is immutable: create a new RLJob'
              fieldPath: .lora
            - rule: self.dataset == oldSelf.dataset
              message: 'dataset is immutable: create a new RLJob'
              fieldPath: .dataset
            - rule: has(self.code) == has(oldSelf.code) && (!has(self.code) || self.code == oldSelf.code)
              message: 'code is immutable: create a new RLJob'
              fieldPath: .code
            - rule: self.rewards == oldSelf.rewards
              message: 'rewards is immutable: create a new RLJob'
              fieldPath: .rewards
            - rule: has(self.environment) == has(oldSelf.environment) && (!has(self.environment) || self.environment
                == oldSelf.environment)
              message: 'environment is immutable: create a new RLJob'
              fieldPath: .environment
            - rule: has(self.agent) == has(oldSelf.agent)
              message: 'agent is immutable: create a new RLJob'
              fieldPath: .agent
            - rule: has(self.warmStart) == has(oldSelf.warmStart) && (!has(self.warmStart) || self.warmStart
                == oldSelf.warmStart)
              message: 'warmStart is immutable: create a new RLJob'
              fieldPath: .warmStart
            - rule: has(self.teacher) == has(oldSelf.teacher)
              message: 'teacher is immutable: create a new RLJob'
              fieldPath: .teacher
            - rule: self.rollout == oldSelf.rollout
              message: 'rollout is immutable: create a new RLJob'
              fieldPath: .rollout
            - rule: has(self.evaluation) == has(oldSelf.evaluation)
              message: 'evaluation is immutable: create a new RLJob'
              fieldPath: .evaluation
            - rule: self.storage == oldSelf.storage
              message: 'storage is immutable: create a new RLJob'
              fieldPath: .storage
            - rule: has(self.sharedGPU) == has(oldSelf.sharedGPU) && (!has(self.sharedGPU) || self.sharedGPU
                == oldSelf.sharedGPU)
              message: 'sharedGPU is immutable: create a new RLJob'
              fieldPath: .sharedGPU
            properties:
              model:
                type: object
                required:
                - name
                description: The base model.
                properties:
                  name:
                    type: string
                    maxLength: 1024
                    pattern: ^(/.+|\w[\w.-]*(/[\w.-]+)?)$
                    description: A Hugging Face hub id, or an absolute path.
                  revision:
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: main
                    description: 'A branch, tag or commit. It is resolved once: every pod of a run gets
                      the same commit.'
                  dtype:
                    enum:
                    - bfloat16
                    - float32
                    type: string
                    default: bfloat16
                    description: The precision of the base weights on both sides. Use float32 on CPUs.
                  maxLength:
                    type: integer
                    maximum: 10000000
                    minimum: 16
                    default: 2048
                    description: The most tokens in one sample, prompt plus completion.
                  chatTemplateArgs:
                    type: object
                    default: {}
                    description: 'Extra arguments for the chat template, such as `enable_thinking: false`.'
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                  processorArgs:
                    type: object
                    default: {}
                    description: Arguments for a vision model's image processor, on both sides, such as
                      `size`.
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                  toolParser:
                    type: string
                    maxLength: 64
                    pattern: ^\w[\w.-]*$
                    description: vLLM's name for the format of the model's tool calls. By default, its
                      family's.
                  reasoningParser:
                    type: string
                    maxLength: 64
                    pattern: ^\w[\w.-]*$
                    description: The same for its reasoning. By default its family's in a job with an
                      agent, and else none.
                  trustRemoteCode:
                    type: boolean
                    default: false
                    description: Whether Python code in the model's repository may run.
                  parameters:
                    type: string
                    maxLength: 16
                    pattern: ^[0-9]+(\.[0-9]+)?[MBT]$
                    description: Its size, such as `135M` or `8.2B`, from which the pods' requests are
                      derived. By default, the one in its name.
                  cache:
                    type: object
                    required:
                    - claimName
                    description: Where downloaded weights are kept. Without it every pod downloads its
                      own copy.
                    properties:
                      claimName:
                        type: string
                        minLength: 1
                        maxLength: 253
                        description: A PersistentVolumeClaim that all pods can mount. It holds a Hugging
                          Face hub cache.
              lora:
                type: object
                default:
                  rank: 32
                  alpha: 32
                  targetModules:
                  - all-linear
                  experts: false
                description: The adapter that is trained, unless `training.weights` is `Full`.
                properties:
                  rank:
                    type: integer
                    maximum: 512
                    minimum: 1
                    default: 32
                    description: The rank of each LoRA matrix.
                  alpha:
                    type: integer
                    maximum: 65536
                    minimum: 1
                    default: 32
                    description: The adapter's output is scaled by alpha / rank.
                  targetModules:
                    type: array
                    items:
                      type: string
                      maxLength: 128
                      pattern: ^\w[\w.-]*$
                    minItems: 1
                    maxItems: 64
                    default:
                    - all-linear
                    description: Names of the linear modules to adapt, or `all-linear` for all in the
                      decoder layers.
                  experts:
                    type: boolean
                    default: false
                    description: Whether to adapt the fused expert weights of a mixture-of-experts model
                      too.
                  initFrom:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: 'A PEFT adapter to start from: a hub id, an absolute path, a URL, or
                      a path in `code` that starts with `./`.'
              dataset:
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.source) || !has(self.mix)'
                  message: dataset takes source or mix, not both
                - rule: '!has(self.mix) || self.mix.all(a, self.mix.exists_one(b, a.name == b.name))'
                  message: each of mix needs a name of its own
                - rule: self.format == 'Chat' || self.systemPrompt == ''
                  message: 'systemPrompt needs format: Chat'
                default:
                  split: train
                  promptColumn: prompt
                  answerColumn: answer
                  format: Chat
                  systemPrompt: ''
                  curriculum: Uniform
                description: The prompts.
                properties:
                  source:
                    type: string
                    minLength: 1
                    maxLength: 4096
                    description: A hub id, or a file, folder or URL of JSON Lines, JSON, CSV, TSV or Parquet.
                      A relative path starts at `code`.
                  config:
                    type: string
                    minLength: 1
                    maxLength: 256
                    description: The configuration of a hub dataset.
                  revision:
                    type: string
                    minLength: 1
                    maxLength: 256
                    description: A branch, tag or commit of a hub dataset.
                  split:
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: train
                    description: The split of a hub dataset, or a word in the names of the files to read
                      from a folder.
                  promptColumn:
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: prompt
                    description: 'The column with the prompt: text, or a list of chat messages. Dots reach
                      into a column.'
                  answerColumn:
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: answer
                    description: The column that rewards compare with. It need not exist. Dots reach into
                      a column.
                  imageColumn:
                    type: string
                    maxLength: 256
                    description: The column with a row's picture or pictures. By default `images` or `image`,
                      if it holds pictures. An empty name means none.
                  format:
                    enum:
                    - Chat
                    - Raw
                    type: string
                    default: Chat
                    description: Chat wraps text in the model's chat template. Raw sends it as it is.
                  systemPrompt:
                    type: string
                    maxLength: 65536
                    default: ''
                    description: A system message to put before each chat prompt that has none.
                  transform:
                    type: string
                    maxLength: 256
                    pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                    description: 'Your function, as `module:name`: a row in; new columns, or None to drop
                      the row, out.'
                  curriculum:
                    enum:
                    - Uniform
                    - Adaptive
                    type: string
                    default: Uniform
                    description: Uniform samples every row in each epoch. Adaptive skips rows that lately
                      gave no signal, so a step may sample only half of its prompts. It tries each row
                      at least every 16 epochs.
                  mix:
                    type: array
                    items:
                      type: object
                      required:
                      - source
                      - name
                      properties:
                        source:
                          type: string
                          minLength: 1
                          maxLength: 4096
                          description: As in `dataset`.
                        config:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        revision:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        split:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        promptColumn:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        imageColumn:
                          type: string
                          maxLength: 256
                          description: As in `dataset`.
                        format:
                          enum:
                          - Chat
                          - Raw
                          type: string
                          description: As in `dataset`.
                        systemPrompt:
                          type: string
                          maxLength: 65536
                          description: As in `dataset`.
                        transform:
                          type: string
                          maxLength: 256
                          pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                          description: As in `dataset`.
                        answerColumn:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        name:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          description: The name of this dataset in metrics and records.
                        weight:
                          type: number
                          maximum: 1000000.0
                          exclusiveMinimum: true
                          default: 1
                          description: Its share of the prompts is this, divided by the sum of all weights.
                          minimum: 0
                        rewards:
                          type: array
                          items:
                            type: string
                            maxLength: 63
                            pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          maxItems: 32
                          description: The names of the rewards that score it. By default all do.
                    minItems: 1
                    maxItems: 16
                    description: Several datasets, in place of `source`. Each inherits what it leaves
                      out from `dataset`.
              code:
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.configMap) || !has(self.url)'
                  message: code takes configMap or url, not both
                description: Your Python modules and small data files.
                properties:
                  configMap:
                    type: string
                    minLength: 1
                    maxLength: 253
                    description: A ConfigMap whose keys are your files. `rljob submit` and `rljob run`
                      use the manifest's folder instead.
                  url:
                    type: string
                    maxLength: 4096
                    pattern: ^[a-z][a-z0-9]*://.+$
                    description: A tar or zip archive of your files, such as `https://...` or `s3://...`.
                  requirements:
                    type: array
                    items:
                      type: string
                      maxLength: 1024
                      pattern: ^[^-\s]
                      x-kubernetes-validations:
                      - rule: '!self.matches(r''^[^-\s]'') || self.matches(r''^[^-\s\v\x85\pZ]'')'
                        message: has a stray space of an unusual kind, such as a no-break space
                    maxItems: 128
                    default: []
                    description: Packages that pip installs for your code when the trainer starts.
              rewards:
                type: array
                items:
                  type: object
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: '[has(self.builtin), has(self.__function__), has(self.url), has(self.judge)].exists_one(given,
                      given)'
                    message: a reward needs exactly one of builtin, function, url and judge
                  - rule: '!has(self.apiKeyEnv) || has(self.url)'
                    message: apiKeyEnv goes with url; a judge has its own
                  - rule: self.name != 'environment'
                    message: the name environment is kept for the environment's own reward
                  properties:
                    name:
                      type: string
                      maxLength: 63
                      pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                      description: The name of this reward in metrics and messages.
                    builtin:
                      enum:
                      - exact
                      - math
                      - regex
                      - similarity
                      - length
                      type: string
                      description: A reward that needs no code.
                    function:
                      type: string
                      maxLength: 256
                      pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                      description: Your own function, as `module:name`, with TRL's or verl's parameters.
                    url:
                      type: string
                      maxLength: 4096
                      pattern: ^https?://[^\s/]\S*$
                      description: A grader service, which gets each sample as JSON and answers with its
                        score.
                      x-kubernetes-validations:
                      - rule: '!self.matches(r''^https?://[^\s/]\S*$'') || self.matches(r''^https?://[^\s\v\x85\pZ/][^\s\v\x85\pZ]*$'')'
                        message: has a stray space of an unusual kind, such as a no-break space
                    judge:
                      type: object
                      required:
                      - baseURL
                      - model
                      - prompt
                      description: A language model that scores each sample.
                      properties:
                        baseURL:
                          type: string
                          maxLength: 4096
                          pattern: ^https?://[^\s/]\S*$
                          description: A server with the OpenAI API, such as `http://judge/v1`.
                          x-kubernetes-validations:
                          - rule: '!self.matches(r''^https?://[^\s/]\S*$'') || self.matches(r''^https?://[^\s\v\x85\pZ/][^\s\v\x85\pZ]*$'')'
                            message: has a stray space of an unusual kind, such as a no-break space
                        model:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: The model to ask.
                        prompt:
                          type: string
                          maxLength: 65536
                          pattern: \{completion\}
                          description: The question. `{completion}`, `{prompt}`, `{answer}` and `{COLUMN}`
                            are filled in. `{images}` shows the judge the episode's pictures.
                        pattern:
                          type: string
                          minLength: 1
                          maxLength: 1024
                          description: A regular expression whose last match in the reply is the score.
                            By default, any number.
                        apiKeyEnv:
                          type: string
                          maxLength: 256
                          pattern: ^[A-Za-z_]\w*$
                          description: The variable, from `env`, that holds the API key.
                    apiKeyEnv:
                      type: string
                      maxLength: 256
                      pattern: ^[A-Za-z_]\w*$
                      description: The variable, from `env`, that holds the bearer token for `url`.
                    retries:
                      type: integer
                      maximum: 100
                      minimum: 0
                      default: 3
                      description: How often a request to `url` or `judge` is repeated after a fault that
                        may pass.
                    args:
                      type: object
                      default: {}
                      description: Further arguments for the built-in, the function, the grader or the
                        judge's request.
                      additionalProperties:
                        x-kubernetes-preserve-unknown-fields: true
                    extract:
                      type: string
                      minLength: 1
                      maxLength: 1024
                      description: A regular expression. Only its last match (its group, if it has one)
                        is scored. With no match the score is 0.
                    weight:
                      type: number
                      maximum: 1000000.0
                      minimum: -1000000.0
                      default: 1
                      description: This reward's weight in the sum.
                    timeoutSeconds:
                      type: integer
                      maximum: 86400
                      minimum: 1
                      default: 60
                      description: How long one call may take. After that its samples count as unscored.
                    concurrency:
                      type: integer
                      maximum: 4096
                      minimum: 1
                      default: 16
                      description: The most calls at once. Each call of a function has a process to itself.
                    spread:
                      type: boolean
                      default: false
                      description: Whether those processes are shared out over all the trainer's pods.
                maxItems: 32
                default: []
                description: What makes a completion good. They are summed by weight. Optional with an
                  environment, an agent or a teacher.
              environment:
                type: object
                x-kubernetes-validations:
                - rule: has(self.factory) != has(self.url)
                  message: environment needs exactly one of factory and url
                description: What answers the policy's turns, for tools and multi-turn tasks.
                properties:
                  factory:
                    type: string
                    maxLength: 256
                    pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                    description: 'What makes each episode''s environment, as `module:name`: ours, TRL''s
                      or skyrl-gym''s.'
                  url:
                    type: string
                    maxLength: 4096
                    pattern: ^(http|ws)s?://[^\s/]\S*$
                    description: 'An OpenEnv server, in place of `factory`: `http://HOST:8000`, or `ws://HOST:8000/ws`.'
                    x-kubernetes-validations:
                    - rule: '!self.matches(r''^(http|ws)s?://[^\s/]\S*$'') || self.matches(r''^(http|ws)s?://[^\s\v\x85\pZ/][^\s\v\x85\pZ]*$'')'
                      message: has a stray space of an unusual kind, such as a no-break space
                  args:
                    type: object
                    default: {}
                    description: The factory's arguments. A skyrl-gym environment gets them as `env_config`,
                      and a server's `reset` gets them with the row's columns.
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                  maxTurns:
                    type: integer
                    maximum: 10000
                    minimum: 1
                    default: 8
                    description: The most turns of the policy in one episode.
                  toolParser:
                    enum:
                    - hermes
                    - llama3_json
                    - qwen3_xml
                    type: string
                    default: hermes
                    description: The format in which the model calls tools. With `hermes`, Qwen3.5's own
                      is read too.
                  timeoutSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 1
                    default: 300
                    description: How long an episode may spend in the environment, in all. After that
                      it is unscored.
                  processes:
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 4
                    description: The most processes that hold environments. Each episode has a thread
                      in one of them.
                  spread:
                    type: boolean
                    default: false
                    description: Whether those processes are shared out over all the trainer's pods.
              agent:
                type: object
                x-kubernetes-validations:
                - rule: has(self.__function__) != has(self.command)
                  message: an agent needs exactly one of function and command
                - rule: has(self.__function__) == has(oldSelf.__function__) && (!has(self.__function__)
                    || self.__function__ == oldSelf.__function__)
                  message: 'agent.function is immutable: create a new RLJob'
                  fieldPath: .function
                - rule: has(self.command) == has(oldSelf.command) && (!has(self.command) || self.command
                    == oldSelf.command)
                  message: 'agent.command is immutable: create a new RLJob'
                  fieldPath: .command
                - rule: dyn(self).args == dyn(oldSelf).args
                  message: 'agent.args is immutable: create a new RLJob'
                  fieldPath: .args
                - rule: self.requirements == oldSelf.requirements
                  message: 'agent.requirements is immutable: create a new RLJob'
                  fieldPath: .requirements
                - rule: self.maxCalls == oldSelf.maxCalls
                  message: 'agent.maxCalls is immutable: create a new RLJob'
                  fieldPath: .maxCalls
                - rule: self.timeoutSeconds == oldSelf.timeoutSeconds
                  message: 'agent.timeoutSeconds is immutable: create a new RLJob'
                  fieldPath: .timeoutSeconds
                - rule: has(self.sandbox) == has(oldSelf.sandbox)
                  message: 'agent.sandbox is immutable: create a new RLJob'
                  fieldPath: .sandbox
                description: A program that plays the episodes through the OpenAI API, in place of `environment`.
                properties:
                  function:
                    type: string
                    maxLength: 256
                    pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                    description: Your function, as `module:name`, which plays one episode through the
                      OpenAI API.
                  command:
                    type: array
                    items:
                      type: string
                      maxLength: 65536
                    minItems: 1
                    maxItems: 256
                    description: A program that does so, such as `[python, agent.py]`. It reads the row
                      as JSON.
                  args:
                    type: object
                    default: {}
                    description: Further arguments for the function.
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                  requirements:
                    type: array
                    items:
                      type: string
                      maxLength: 1024
                      pattern: ^[^-\s]
                      x-kubernetes-validations:
                      - rule: '!self.matches(r''^[^-\s]'') || self.matches(r''^[^-\s\v\x85\pZ]'')'
                        message: has a stray space of an unusual kind, such as a no-break space
                    maxItems: 128
                    default: []
                    description: Packages that pip installs for the agent alone. By default, those of
                      `code.requirements`.
                  maxCalls:
                    type: integer
                    maximum: 100000
                    minimum: 1
                    default: 50
                    description: The most calls of the model in one episode.
                  timeoutSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 1
                    default: 600
                    description: How long an episode may take, apart from its waits for the model. It
                      is then unscored.
                  concurrency:
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 64
                    description: The most episodes at once in each sandbox pod, or else in the trainer's
                      pod.
                  sandbox:
                    type: object
                    required:
                    - image
                    description: Pods of their own for the episodes, without the job's storage, GPUs and
                      Secrets.
                    properties:
                      image:
                        type: string
                        maxLength: 512
                        pattern: ^[!-~]+$
                        description: An image with `python3`, of version 3.9 or later, and whatever else
                          the agent needs.
                      replicas:
                        type: integer
                        maximum: 4096
                        minimum: 1
                        default: 1
                        description: The number of pods.
                      resources:
                        type: object
                        default:
                          requests: {}
                          limits: {}
                        description: Of the `sandbox` container of each pod.
                        properties:
                          requests:
                            type: object
                            maxProperties: 32
                            default: {}
                            description: What the scheduler reserves, such as `cpu` and `memory`. Those
                              two and `ephemeral-storage` are by default their limit, or else derived
                              from the job.
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                              minimum: 0
                              maxLength: 32
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                          limits:
                            type: object
                            maxProperties: 32
                            default: {}
                            description: What the container may not exceed. Its part's `gpus`, if any,
                              adds `nvidia.com/gpu`.
                            additionalProperties:
                              x-kubernetes-int-or-string: true
                              minimum: 0
                              maxLength: 32
                              pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                      podTemplate:
                        type: object
                        description: Merged into the sandbox pods, which get neither `spec.podTemplate`
                          nor `spec.env`.
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
              warmStart:
                type: object
                required:
                - dataset
                - steps
                description: Supervised steps before step 1. The policy after them is version 0.
                properties:
                  dataset:
                    type: object
                    required:
                    - source
                    description: The demonstrations. They inherit what they leave out from `dataset`.
                    properties:
                      source:
                        type: string
                        minLength: 1
                        maxLength: 4096
                        description: As in `dataset`. Another source does not inherit `config`, `revision`
                          and `transform`.
                      config:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: As in `dataset`.
                      revision:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: As in `dataset`.
                      split:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: As in `dataset`.
                      promptColumn:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: As in `dataset`.
                      imageColumn:
                        type: string
                        maxLength: 256
                        description: As in `dataset`.
                      format:
                        enum:
                        - Chat
                        - Raw
                        type: string
                        description: As in `dataset`.
                      systemPrompt:
                        type: string
                        maxLength: 65536
                        description: As in `dataset`.
                      transform:
                        type: string
                        maxLength: 256
                        pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                        description: As in `dataset`.
                      completionColumn:
                        type: string
                        minLength: 1
                        maxLength: 256
                        default: completion
                        description: 'The column with what the model is to answer to the prompt: text,
                          or a list of messages.'
                      messagesColumn:
                        type: string
                        minLength: 1
                        maxLength: 256
                        default: messages
                        description: The column with a whole chat, for rows that have no completion.
                      toolsColumn:
                        type: string
                        minLength: 1
                        maxLength: 256
                        default: tools
                        description: The column with the schemas of the chat's tools. It need not exist.
                  steps:
                    type: integer
                    maximum: 10000000
                    minimum: 1
                    description: The supervised steps. Each is one update.
                  batchSize:
                    type: integer
                    maximum: 65536
                    minimum: 1
                    default: 32
                    description: The rows in one step.
                  learningRate:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    default: 0.0001
                    description: AdamW's learning rate, which stays constant.
                    minimum: 0
              teacher:
                type: object
                x-kubernetes-validations:
                - rule: has(self.model) || has(self.baseURL)
                  message: teacher needs model or baseURL
                - rule: '!has(self.apiKeyEnv) || has(self.baseURL)'
                  message: apiKeyEnv goes with baseURL
                - rule: self.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --model --revision --max-model-len'.indexOf('
                    ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
                  message: 'teacher.args must not set --model, --revision, --max-model-len: use teacher.model,
                    teacher.revision and model.maxLength'
                - rule: self.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --logprobs-mode'.indexOf('
                    ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
                  message: 'teacher.args must not set --logprobs-mode: distillation needs the teacher''s
                    own logprobs'
                - rule: self.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --host --port --uds --api-key
                    --ssl-keyfile --ssl-certfile --served-model-name --enable-scale-out --no-enable-scale-out
                    --disable-scale-out --tokens-only --skip-tokenizer-init --api-server-count -asc --data-parallel-size
                    -dp --headless --grpc'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'teacher.args must not set --host, --port, --uds, --api-key, --ssl-keyfile,
                    --ssl-certfile, --served-model-name, --enable-scale-out, --no-enable-scale-out, --disable-scale-out,
                    --tokens-only, --skip-tokenizer-init, --api-server-count, -asc, --data-parallel-size,
                    -dp, --headless, --grpc: the sidecar needs one private server with its token and text
                    routes'
                - rule: self.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --tensor-parallel-size -tp
                    --pipeline-parallel-size -pp --prefill-context-parallel-size -pcp --distributed-executor-backend'.indexOf('
                    ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
                  message: 'teacher.args must not set --tensor-parallel-size, -tp, --pipeline-parallel-size,
                    -pp, --prefill-context-parallel-size, -pcp, --distributed-executor-backend: a replica
                    splits the model over its own GPUs by tensor parallelism, so use teacher.gpus'
                - rule: self.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --disable-log-stats'.indexOf('
                    ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
                  message: 'teacher.args must not set --disable-log-stats: the sidecar tells a frozen
                    engine by its token counters'
                - rule: self.args.all(arg, !arg.matches('^-[-_A-Za-z]') || ' --config'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'teacher.args must not set --config: flags in a file cannot be checked, so
                    list them in args'
                - rule: has(self.model) == has(oldSelf.model) && (!has(self.model) || self.model == oldSelf.model)
                  message: 'teacher.model is immutable: create a new RLJob'
                  fieldPath: .model
                - rule: self.revision == oldSelf.revision
                  message: 'teacher.revision is immutable: create a new RLJob'
                  fieldPath: .revision
                - rule: has(self.parameters) == has(oldSelf.parameters) && (!has(self.parameters) || self.parameters
                    == oldSelf.parameters)
                  message: 'teacher.parameters is immutable: create a new RLJob'
                  fieldPath: .parameters
                - rule: self.weight == oldSelf.weight
                  message: 'teacher.weight is immutable: create a new RLJob'
                  fieldPath: .weight
                - rule: has(self.baseURL) == has(oldSelf.baseURL) && (!has(self.baseURL) || self.baseURL
                    == oldSelf.baseURL)
                  message: 'teacher.baseURL is immutable: create a new RLJob'
                  fieldPath: .baseURL
                - rule: has(self.apiKeyEnv) == has(oldSelf.apiKeyEnv) && (!has(self.apiKeyEnv) || self.apiKeyEnv
                    == oldSelf.apiKeyEnv)
                  message: 'teacher.apiKeyEnv is immutable: create a new RLJob'
                  fieldPath: .apiKeyEnv
                - rule: self.concurrency == oldSelf.concurrency
                  message: 'teacher.concurrency is immutable: create a new RLJob'
                  fieldPath: .concurrency
                - rule: self.gpus == oldSelf.gpus
                  message: 'teacher.gpus is immutable: create a new RLJob'
                  fieldPath: .gpus
                description: A model that scores each sampled token, for on-policy distillation.
                properties:
                  model:
                    type: string
                    maxLength: 1024
                    pattern: ^(/.+|\w[\w.:@/-]*)$
                    description: A Hugging Face hub id or an absolute path, with the policy's vocabulary.
                      With `baseURL`, the name that the server knows it by, if it serves several.
                  revision:
                    type: string
                    minLength: 1
                    maxLength: 256
                    default: main
                    description: A branch, tag or commit.
                  parameters:
                    type: string
                    maxLength: 16
                    pattern: ^[0-9]+(\.[0-9]+)?[MBT]$
                    description: Its size, as in `model.parameters`.
                  weight:
                    type: number
                    maximum: 1000000.0
                    exclusiveMinimum: true
                    default: 1
                    description: The teacher's logprob less the sampler's, times this, is added to a token's
                      advantage.
                    minimum: 0
                  baseURL:
                    type: string
                    maxLength: 4096
                    pattern: ^https?://[^\s/]\S*$
                    description: A vLLM that runs already, such as `http://teacher:8000/v1`. The job then
                      starts none.
                    x-kubernetes-validations:
                    - rule: '!self.matches(r''^https?://[^\s/]\S*$'') || self.matches(r''^https?://[^\s\v\x85\pZ/][^\s\v\x85\pZ]*$'')'
                      message: has a stray space of an unusual kind, such as a no-break space
                  apiKeyEnv:
                    type: string
                    maxLength: 256
                    pattern: ^[A-Za-z_]\w*$
                    description: The variable, from `env`, that holds the API key for `baseURL`.
                  concurrency:
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 64
                    description: The most requests at once, for each replica or for `baseURL`.
                  replicas:
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 1
                    description: The number of vLLM servers.
                  gpus:
                    type: integer
                    maximum: 16
                    minimum: 0
                    default: 1
                    description: The GPUs of each. Several split the model by tensor parallelism. 0 runs
                      on the CPU.
                  args:
                    type: array
                    items:
                      type: string
                      maxLength: 4096
                    maxItems: 128
                    default: []
                    description: More flags for `vllm serve`. Those that the job depends on are refused.
                  image:
                    type: string
                    maxLength: 512
                    pattern: ^[!-~]+$
                    description: The vLLM image. By default, the operator's when the job first started.
                  resources:
                    type: object
                    default:
                      requests: {}
                      limits: {}
                    description: Of the `vllm` container.
                    properties:
                      requests:
                        type: object
                        maxProperties: 32
                        default: {}
                        description: What the scheduler reserves, such as `cpu` and `memory`. Those two
                          and `ephemeral-storage` are by default their limit, or else derived from the
                          job.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                      limits:
                        type: object
                        maxProperties: 32
                        default: {}
                        description: What the container may not exceed. Its part's `gpus`, if any, adds
                          `nvidia.com/gpu`.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                  podTemplate:
                    type: object
                    description: Merged into the teacher's pods, over `spec.podTemplate`.
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
              rollout:
                type: object
                default:
                  promptsPerStep: 32
                  samplesPerPrompt: 8
                  maxTokens: 512
                  temperature: 1.0
                  stop: []
                  refill: false
                description: How completions are sampled.
                properties:
                  promptsPerStep:
                    type: integer
                    maximum: 65536
                    minimum: 1
                    default: 32
                    description: The prompts in one step's batch.
                  samplesPerPrompt:
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 8
                    description: The size of a group. Each sample's advantage is measured against its
                      group, so 1 is only for a `teacher` with no rewards, or for `training.advantage.function`.
                  maxTokens:
                    type: integer
                    maximum: 10000000
                    minimum: 1
                    default: 512
                    description: The most tokens that the model may generate in one turn.
                  temperature:
                    type: number
                    maximum: 2
                    minimum: 0.01
                    default: 1.0
                    description: The sampling temperature. The trainer scores tokens at the same one.
                    x-kubernetes-validations:
                    - rule: self >= 0.01
                      message: must be at least 0.01
                  topP:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    description: Only the likeliest tokens that hold this much probability are sampled.
                      The trainer normalises over the very same ones.
                    minimum: 0
                  topK:
                    type: integer
                    maximum: 1000000
                    minimum: 2
                    description: The same for a number of tokens. With `topP`, it bounds what the replicas
                      have to send.
                  stop:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 256
                    maxItems: 16
                    default: []
                    description: Strings that end a turn.
                  refill:
                    type: boolean
                    default: false
                    description: Whether a group that teaches nothing, as when its rewards are equal,
                      is replaced.
              training:
                type: object
                required:
                - steps
                description: How the policy is updated.
                properties:
                  steps:
                    type: integer
                    maximum: 10000000
                    minimum: 0
                    description: The steps to train. One step is one batch and one new version of the
                      policy. With 0, the job is only its `warmStart` or its `evaluation`.
                  weights:
                    enum:
                    - LoRA
                    - Full
                    type: string
                    default: LoRA
                    description: 'What is trained: the adapter of `lora`, or all weights of the language
                      model.'
                  learningRate:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    default: 1.0e-05
                    description: AdamW's peak learning rate. Full weights want about 1e-6.
                    minimum: 0
                  warmupSteps:
                    type: integer
                    maximum: 10000000
                    minimum: 0
                    default: 0
                    description: The steps over which the learning rate rises to its peak.
                  schedule:
                    enum:
                    - Constant
                    - Linear
                    - Cosine
                    type: string
                    default: Constant
                    description: How the learning rate falls after the warm-up.
                  weightDecay:
                    type: number
                    maximum: 1
                    minimum: 0
                    default: 0
                    description: AdamW's weight decay.
                  maxGradNorm:
                    type: number
                    maximum: 1000000
                    exclusiveMinimum: true
                    default: 1
                    description: The gradient's norm is clipped to this.
                    minimum: 0
                  updatesPerStep:
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                    description: The optimiser updates in one step. Each takes an equal share of the batch's
                      groups.
                  advantage:
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(self.scale) || !has(self.__function__)'
                      message: advantage takes scale or function, not both
                    default: {}
                    description: How rewards become advantages.
                    properties:
                      scale:
                        enum:
                        - None
                        - Group
                        - Batch
                        type: string
                        description: Whose standard deviation of rewards divides each advantage. By default
                          `Group` with the losses GRPO and GSPO, and else `None`.
                      function:
                        type: string
                        maxLength: 256
                        pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                        description: 'Your own function, as `module:name`: a group''s `rewards` and `lengths`
                          in, advantages out.'
                  loss:
                    type: object
                    x-kubernetes-validations:
                    - rule: '!has(dyn(self).args) || has(self.__function__)'
                      message: args goes with function
                    default:
                      name: MaskedRatio
                      klCoefficient: 0.0
                      entropyCoefficient: 0.0
                      aggregation: Token
                    description: What is minimised.
                    properties:
                      name:
                        enum:
                        - MaskedRatio
                        - GRPO
                        - CISPO
                        - GSPO
                        type: string
                        default: MaskedRatio
                        description: The policy loss.
                      function:
                        type: string
                        maxLength: 256
                        pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                        description: 'Your own loss, as `module:name`, in place of that one: tensors in,
                          a loss for each token out.'
                      args:
                        type: object
                        description: Further arguments for the function.
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                      clipLow:
                        type: number
                        maximum: 1
                        exclusiveMinimum: true
                        description: How far a probability (MaskedRatio) or ratio may fall. Each loss
                          has its own default.
                        minimum: 0
                      clipHigh:
                        type: number
                        maximum: 100
                        exclusiveMinimum: true
                        description: How far a probability (MaskedRatio) or ratio may rise. Each loss
                          has its own default.
                        minimum: 0
                      klCoefficient:
                        type: number
                        maximum: 100
                        minimum: 0
                        default: 0
                        description: The weight of a KL penalty towards the base model.
                      entropyCoefficient:
                        type: number
                        maximum: 100
                        minimum: 0
                        default: 0
                        description: The weight of a bonus for the policy's entropy.
                      aggregation:
                        enum:
                        - Token
                        - Sequence
                        type: string
                        default: Token
                        description: Whether every token counts alike in the mean, or every episode, however
                          long.
                  maskTruncated:
                    type: boolean
                    default: false
                    description: Whether samples that ran out of tokens are left out of the loss.
                  microBatchTokens:
                    type: integer
                    maximum: 10000000
                    minimum: 16
                    default: 16384
                    description: The most tokens in a forward pass, if memory holds so many. A longer
                      sample runs alone.
                  gradientCheckpointing:
                    type: boolean
                    default: false
                    description: Whether all activations are always recomputed, and not only as memory
                      demands.
                  seed:
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    default: 0
                    description: Seeds the order of prompts, the sampling and the adapter's first values.
                x-kubernetes-validations:
                - rule: self.weights == oldSelf.weights
                  message: 'training.weights is immutable: create a new RLJob'
                  fieldPath: .weights
                - rule: self.updatesPerStep == oldSelf.updatesPerStep
                  message: 'training.updatesPerStep is immutable: create a new RLJob'
                  fieldPath: .updatesPerStep
                - rule: self.advantage == oldSelf.advantage
                  message: 'training.advantage is immutable: create a new RLJob'
                  fieldPath: .advantage
                - rule: self.loss == oldSelf.loss
                  message: 'training.loss is immutable: create a new RLJob'
                  fieldPath: .loss
                - rule: self.maskTruncated == oldSelf.maskTruncated
                  message: 'training.maskTruncated is immutable: create a new RLJob'
                  fieldPath: .maskTruncated
                - rule: self.microBatchTokens == oldSelf.microBatchTokens
                  message: 'training.microBatchTokens is immutable: create a new RLJob'
                  fieldPath: .microBatchTokens
                - rule: self.gradientCheckpointing == oldSelf.gradientCheckpointing
                  message: 'training.gradientCheckpointing is immutable: create a new RLJob'
                  fieldPath: .gradientCheckpointing
                - rule: self.seed == oldSelf.seed
                  message: 'training.seed is immutable: create a new RLJob'
                  fieldPath: .seed
              sync:
                type: object
                default:
                  maxStaleness: 2
                  inFlight: Finish
                  verify: true
                description: How replicas follow the learner.
                properties:
                  maxStaleness:
                    type: integer
                    maximum: 16
                    minimum: 0
                    default: 2
                    description: How many versions older than the learner's a trained sample may be. 0
                      is on-policy.
                  inFlight:
                    enum:
                    - Finish
                    - Resume
                    type: string
                    default: Finish
                    description: Whether running rollouts finish under their adapter, or resume under
                      each new one. With full weights they always resume.
                  verify:
                    type: boolean
                    default: true
                    description: Whether each replica must prove that it reproduces the learner's logprobs.
              routerReplay:
                type: object
                default:
                  enabled: false
                description: Routing replay for mixture-of-experts models.
                properties:
                  enabled:
                    type: boolean
                    default: false
                    description: Whether the trainer reuses the experts that the sampler chose. For MoE
                      models.
              evaluation:
                type: object
                required:
                - datasets
                x-kubernetes-validations:
                - rule: self.datasets.all(a, self.datasets.exists_one(b, a.name == b.name))
                  message: each of datasets needs a name of its own
                - rule: self.datasets == oldSelf.datasets
                  message: 'evaluation.datasets is immutable: create a new RLJob'
                  fieldPath: .datasets
                - rule: self.standalone == oldSelf.standalone
                  message: 'evaluation.standalone is immutable: create a new RLJob'
                  fieldPath: .standalone
                description: Held-out sets on which the policy is measured as it trains.
                properties:
                  everySteps:
                    type: integer
                    maximum: 10000000
                    minimum: 1
                    default: 20
                    description: The steps between evaluations. There is also one before the first step.
                  datasets:
                    type: array
                    items:
                      type: object
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: self.samplesPerPrompt == 1 || self.temperature > 0.0
                        message: samplesPerPrompt over 1 needs a temperature over 0
                      - rule: '!has(self.rewards) || !has(self.passOn) || self.passOn in self.rewards
                          || self.passOn in [''environment'', ''agent'']'
                        message: passOn must be one of this set's rewards
                      properties:
                        source:
                          type: string
                          minLength: 1
                          maxLength: 4096
                          description: As in `dataset`. Another source does not inherit `config` and `revision`.
                        config:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        revision:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        split:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        promptColumn:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        imageColumn:
                          type: string
                          maxLength: 256
                          description: As in `dataset`.
                        format:
                          enum:
                          - Chat
                          - Raw
                          type: string
                          description: As in `dataset`.
                        systemPrompt:
                          type: string
                          maxLength: 65536
                          description: As in `dataset`.
                        transform:
                          type: string
                          maxLength: 256
                          pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                          description: As in `dataset`.
                        answerColumn:
                          type: string
                          minLength: 1
                          maxLength: 256
                          description: As in `dataset`.
                        name:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          description: The name of this set in the status and in metrics.
                        maxPrompts:
                          type: integer
                          maximum: 10000000
                          minimum: 1
                          description: Only this many rows, from the start, are used. By default all are.
                        samplesPerPrompt:
                          type: integer
                          maximum: 256
                          minimum: 1
                          default: 1
                          description: 'The attempts at each prompt: the k of pass@k.'
                        temperature:
                          type: number
                          maximum: 2
                          minimum: 0
                          default: 0
                          description: The sampling temperature. 0 always takes the likeliest token.
                        topP:
                          type: number
                          maximum: 1
                          exclusiveMinimum: true
                          description: As in `rollout`, and by default the same.
                          minimum: 0
                        topK:
                          type: integer
                          maximum: 1000000
                          minimum: 1
                          description: As in `rollout`, and by default the same.
                        maxTokens:
                          type: integer
                          maximum: 10000000
                          minimum: 1
                          description: As in `rollout`, and by default the same.
                        rewards:
                          type: array
                          items:
                            type: string
                            maxLength: 63
                            pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          maxItems: 32
                          description: The names of the rewards that score it. By default all do.
                        passReward:
                          type: number
                          maximum: 1000000000.0
                          minimum: -1000000000.0
                          default: 1
                          description: The reward from which a sample counts as a pass, for pass@k.
                        passOn:
                          type: string
                          maxLength: 63
                          pattern: ^[A-Za-z][A-Za-z0-9_-]*$
                          description: The reward, by name, whose own unweighted score must reach `passReward`.
                            By default the weighted sum of all must, which a bonus for format may do with
                            a wrong answer.
                    minItems: 1
                    maxItems: 8
                    description: The held-out sets. Each inherits what it leaves out from `dataset`.
                  standalone:
                    type: boolean
                    default: false
                    description: Whether the job only evaluates, with no learner and so no trainer GPU.
                      Replicas are given the weights of `checkpoint.resumeFrom` or `lora.initFrom`, and
                      are not verified.
              checkpoint:
                type: object
                x-kubernetes-validations:
                - rule: '!has(self.resumeStep) || has(self.resumeFrom)'
                  message: resumeStep goes with resumeFrom
                - rule: has(self.resumeFrom) == has(oldSelf.resumeFrom) && (!has(self.resumeFrom) || self.resumeFrom
                    == oldSelf.resumeFrom)
                  message: 'checkpoint.resumeFrom is immutable: create a new RLJob'
                  fieldPath: .resumeFrom
                - rule: has(self.resumeStep) == has(oldSelf.resumeStep) && (!has(self.resumeStep) || self.resumeStep
                    == oldSelf.resumeStep)
                  message: 'checkpoint.resumeStep is immutable: create a new RLJob'
                  fieldPath: .resumeStep
                default:
                  everySteps: 10
                  keep: 3
                description: When the run's state is saved.
                properties:
                  everySteps:
                    type: integer
                    maximum: 10000000
                    minimum: 1
                    default: 10
                    description: The steps between checkpoints. One is also written at the end, and on
                      SIGTERM.
                  keep:
                    type: integer
                    maximum: 10000
                    minimum: 1
                    default: 3
                    description: How many of the newest checkpoints are kept.
                  resumeFrom:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: The folder or URL of another run, whose checkpoint this run continues.
                  resumeStep:
                    type: integer
                    maximum: 10000000
                    minimum: 0
                    description: The step of that checkpoint. By default the newest is taken.
              storage:
                type: object
                x-kubernetes-validations:
                - rule: '[has(self.storageClassName), has(self.claimName), has(self.url)].filter(given,
                    given).size() <= 1'
                  message: storage takes at most one of storageClassName, claimName and url
                - rule: '!has(self.url) || !self.url.startsWith(''pvc://'')'
                  message: name a claim in storage.claimName, not in storage.url
                default:
                  size: 20Gi
                description: Where checkpoints, metrics and the final adapter or model go.
                properties:
                  size:
                    x-kubernetes-int-or-string: true
                    minimum: 0
                    maxLength: 32
                    pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                    default: 20Gi
                    description: The size of the claim that is made for the run. It outlives the RLJob.
                  storageClassName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    description: That claim's class. By default, the cluster's.
                  claimName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    description: An existing claim to use instead. Each run gets a folder of its own on
                      it.
                  url:
                    type: string
                    maxLength: 1024
                    pattern: ^[a-z][a-z0-9]*://.+$
                    description: An object store, such as `s3://bucket/runs`. Each run gets a folder of
                      its own below it.
              output:
                type: object
                default:
                  saveRollouts: false
                  trackers:
                    tensorboard: false
                    completions: true
                description: What else is recorded.
                properties:
                  saveRollouts:
                    type: boolean
                    default: false
                    description: Whether every sample's text and reward is written to `rollouts/`.
                  trackers:
                    type: object
                    default:
                      tensorboard: false
                      completions: true
                    description: Experiment trackers that get each step's metrics and the evaluation results.
                    properties:
                      wandb:
                        type: object
                        description: Weights & Biases. Set `WANDB_API_KEY` in `env`, and `WANDB_BASE_URL`
                          for your own server.
                        properties:
                          project:
                            type: string
                            maxLength: 128
                            pattern: ^[^/\\#?%:]+$
                            default: rljob
                            description: The project. It is created if need be.
                          entity:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The team or user. By default, the API key's own.
                          name:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The run's name. By default, that of its folder.
                      mlflow:
                        type: object
                        description: MLflow. Its credentials, such as `MLFLOW_TRACKING_TOKEN`, go in `env`.
                        properties:
                          trackingURI:
                            type: string
                            minLength: 1
                            maxLength: 1024
                            description: The server, such as `http://mlflow:5000`. By default, `MLFLOW_TRACKING_URI`
                              from `env`.
                          experiment:
                            type: string
                            minLength: 1
                            maxLength: 256
                            default: rljob
                            description: The experiment. It is created if need be.
                          name:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The run's name. By default, that of its folder.
                      tensorboard:
                        type: boolean
                        default: false
                        description: Whether TensorBoard's event file is written to `tensorboard/` in
                          the run's storage.
                      completions:
                        type: boolean
                        default: true
                        description: Whether the trackers also get tables of a few prompts, completions
                          and answers.
              inference:
                type: object
                x-kubernetes-validations:
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --model --revision --code-revision --tokenizer --tokenizer-revision
                    --hf-config-path --hf-overrides --dtype --max-model-len --trust-remote-code --no-trust-remote-code'.indexOf('
                    ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
                  message: 'inference.args must not set --model, --revision, --code-revision, --tokenizer,
                    --tokenizer-revision, --hf-config-path, --hf-overrides, --dtype, --max-model-len,
                    --trust-remote-code, --no-trust-remote-code: the sampler must serve the trainer''s
                    model, so use spec.model'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --enable-lora --no-enable-lora --disable-lora --lora-modules
                    --lora-dtype --max-lora-rank --max-loras --max-cpu-loras --enable-mixed-moe-lora-format
                    --no-enable-mixed-moe-lora-format --disable-mixed-moe-lora-format'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'inference.args must not set --enable-lora, --no-enable-lora, --disable-lora,
                    --lora-modules, --lora-dtype, --max-lora-rank, --max-loras, --max-cpu-loras, --enable-mixed-moe-lora-format,
                    --no-enable-mixed-moe-lora-format, --disable-mixed-moe-lora-format: adapters follow
                    from spec.lora and sync.maxStaleness'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --logprobs-mode --generation-config --override-generation-config
                    --logits-processors'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'inference.args must not set --logprobs-mode, --generation-config, --override-generation-config,
                    --logits-processors: the trainer must know the distribution that was sampled, so use
                    spec.rollout'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --enable-return-routed-experts --no-enable-return-routed-experts
                    --disable-return-routed-experts'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'inference.args must not set --enable-return-routed-experts, --no-enable-return-routed-experts,
                    --disable-return-routed-experts: use routerReplay.enabled'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --host --port --uds --api-key --ssl-keyfile --ssl-certfile
                    --served-model-name --enable-scale-out --no-enable-scale-out --disable-scale-out --tokens-only
                    --skip-tokenizer-init --api-server-count -asc --data-parallel-size -dp --headless
                    --grpc'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) <
                    0)
                  message: 'inference.args must not set --host, --port, --uds, --api-key, --ssl-keyfile,
                    --ssl-certfile, --served-model-name, --enable-scale-out, --no-enable-scale-out, --disable-scale-out,
                    --tokens-only, --skip-tokenizer-init, --api-server-count, -asc, --data-parallel-size,
                    -dp, --headless, --grpc: the sidecar needs one private server with its token and text
                    routes'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --tensor-parallel-size -tp --pipeline-parallel-size
                    -pp --prefill-context-parallel-size -pcp --distributed-executor-backend'.indexOf('
                    ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_', '-')) < 0)
                  message: 'inference.args must not set --tensor-parallel-size, -tp, --pipeline-parallel-size,
                    -pp, --prefill-context-parallel-size, -pcp, --distributed-executor-backend: a replica
                    splits the model over its own GPUs by tensor parallelism, so use inference.gpus'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --disable-log-stats'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'inference.args must not set --disable-log-stats: the sidecar tells a frozen
                    engine by its token counters'
                  optionalOldSelf: true
                - rule: (oldSelf.hasValue() && oldSelf.value().args == self.args) || self.args.all(arg,
                    !arg.matches('^-[-_A-Za-z]') || ' --config'.indexOf(' ' + arg.find('^-[-_A-Za-z][-_A-Za-z0-9]*').replace('_',
                    '-')) < 0)
                  message: 'inference.args must not set --config: flags in a file cannot be checked, so
                    list them in args'
                  optionalOldSelf: true
                - rule: self.gpus == oldSelf.gpus
                  message: 'inference.gpus is immutable: create a new RLJob'
                  fieldPath: .gpus
                default:
                  replicas: 1
                  gpus: 1
                  args: []
                  resources:
                    requests: {}
                    limits: {}
                description: The vLLM replicas.
                properties:
                  replicas:
                    type: integer
                    maximum: 1024
                    minimum: 1
                    default: 1
                    description: The number of vLLM servers, or with `autoscale` the number to start with.
                      `kubectl scale` sets it.
                  autoscale:
                    type: object
                    required:
                    - maxReplicas
                    x-kubernetes-validations:
                    - rule: self.minReplicas <= self.maxReplicas
                      message: inference.autoscale.minReplicas must not exceed maxReplicas
                    description: Adds replicas while the learner waits for them and more would help, and
                      drains idle ones.
                    properties:
                      minReplicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        default: 1
                        description: The fewest replicas.
                      maxReplicas:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        description: The most replicas.
                  gpus:
                    type: integer
                    maximum: 16
                    minimum: 0
                    default: 1
                    description: The GPUs of each replica. Several split the model by tensor parallelism,
                      so their number must divide its attention heads. 0 runs on the CPU.
                  gpuMemoryFraction:
                    type: number
                    maximum: 1
                    exclusiveMinimum: true
                    description: 'vLLM''s share of each GPU''s memory: by default 0.9, or less with `sharedGPU`.'
                    minimum: 0
                  args:
                    type: array
                    items:
                      type: string
                      maxLength: 4096
                    maxItems: 128
                    default: []
                    description: More flags for `vllm serve`. Those that correctness depends on are refused.
                  image:
                    type: string
                    maxLength: 512
                    pattern: ^[!-~]+$
                    description: The vLLM image. By default, the operator's when the job first started.
                  resources:
                    type: object
                    default:
                      requests: {}
                      limits: {}
                    description: Of the `vllm` container.
                    properties:
                      requests:
                        type: object
                        maxProperties: 32
                        default: {}
                        description: What the scheduler reserves, such as `cpu` and `memory`. Those two
                          and `ephemeral-storage` are by default their limit, or else derived from the
                          job.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                      limits:
                        type: object
                        maxProperties: 32
                        default: {}
                        description: What the container may not exceed. Its part's `gpus`, if any, adds
                          `nvidia.com/gpu`.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                  podTemplate:
                    type: object
                    description: Merged into the inference pods, over `spec.podTemplate`.
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
              trainer:
                type: object
                default:
                  replicas: 1
                  gpus: 1
                  shardModel: false
                  resources:
                    requests: {}
                    limits: {}
                description: The pods that run the coordinator and the learner.
                properties:
                  replicas:
                    type: integer
                    maximum: 128
                    minimum: 1
                    default: 1
                    description: The number of trainer pods. The first also runs the coordinator, and
                      alone mounts storage.
                  gpus:
                    type: integer
                    maximum: 16
                    minimum: 0
                    default: 1
                    description: The GPUs of each pod, with a rank of the learner on each. 0 runs one
                      rank on the CPU.
                  shardModel:
                    type: boolean
                    default: false
                    description: Whether each rank holds only its share of the base model (FSDP2), and
                      not a whole copy. Full weights are always sharded over several ranks.
                  image:
                    type: string
                    maxLength: 512
                    pattern: ^[!-~]+$
                    description: The trainer image. By default, the operator's when the job first started.
                  resources:
                    type: object
                    default:
                      requests: {}
                      limits: {}
                    description: Of the `trainer` container of each pod.
                    properties:
                      requests:
                        type: object
                        maxProperties: 32
                        default: {}
                        description: What the scheduler reserves, such as `cpu` and `memory`. Those two
                          and `ephemeral-storage` are by default their limit, or else derived from the
                          job.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                      limits:
                        type: object
                        maxProperties: 32
                        default: {}
                        description: What the container may not exceed. Its part's `gpus`, if any, adds
                          `nvidia.com/gpu`.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          minimum: 0
                          maxLength: 32
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$
                  podTemplate:
                    type: object
                    description: Merged into the trainer pods, over `spec.podTemplate`.
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
              sharedGPU:
                type: object
                required:
                - mode
                description: Lets inference and the trainer use the same GPU.
                properties:
                  mode:
                    enum:
                    - TimeSlicing
                    - DRA
                    type: string
                    description: How the cluster lets several pods use one GPU. With `DRA` they share
                      one ResourceClaim.
                  deviceClassName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    default: gpu.nvidia.com
                    description: With `DRA`, the DeviceClass of the GPU to claim.
              env:
                type: array
                items:
                  type: object
                  required:
                  - name
                  x-kubernetes-validations:
                  - rule: '!has(self.value) || !has(self.valueFrom)'
                    message: a variable cannot have both value and valueFrom
                  - rule: '!self.name.startsWith(''RLJOB_'')'
                    message: names that start with RLJOB_ are reserved
                  properties:
                    name:
                      type: string
                      maxLength: 256
                      pattern: ^[A-Za-z_][A-Za-z0-9_.-]*$
                      description: The variable's name.
                    value:
                      type: string
                      maxLength: 32768
                      description: 'Its value, taken literally: `$(NAME)` is not expanded.'
                    valueFrom:
                      type: object
                      x-kubernetes-validations:
                      - rule: '[has(self.secretKeyRef), has(self.configMapKeyRef), has(self.fieldRef)].exists_one(given,
                          given)'
                        message: valueFrom needs exactly one of secretKeyRef, configMapKeyRef and fieldRef
                      description: Where the cluster finds its value. `rljob run` takes it from its own
                        environment.
                      properties:
                        secretKeyRef:
                          type: object
                          required:
                          - name
                          - key
                          description: A key of a Secret.
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              description: The object's name, in the job's namespace.
                            key:
                              type: string
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              description: The key that holds the value.
                            optional:
                              type: boolean
                              default: false
                              description: Whether the pods may start without it.
                        configMapKeyRef:
                          type: object
                          required:
                          - name
                          - key
                          description: A key of a ConfigMap.
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              description: The object's name, in the job's namespace.
                            key:
                              type: string
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              description: The key that holds the value.
                            optional:
                              type: boolean
                              default: false
                              description: Whether the pods may start without it.
                        fieldRef:
                          type: object
                          required:
                          - fieldPath
                          description: A field of the pod.
                          properties:
                            fieldPath:
                              type: string
                              minLength: 1
                              maxLength: 512
                              description: A field of the pod, such as `spec.nodeName`.
                maxItems: 128
                default: []
                description: Variables for the `vllm`, `sidecar` and `trainer` containers, such as `HF_TOKEN`.
              podTemplate:
                type: object
                description: Merged into every pod but a sandbox. Lists merge by name; containers are
                  `vllm`, `sidecar`, `trainer`.
                additionalProperties:
                  x-kubernetes-preserve-unknown-fields: true
              suspend:
                type: boolean
                default: false
                description: Whether to checkpoint and free all pods. Set it back to false to resume.
              backoffLimit:
                type: integer
                maximum: 10000
                minimum: 0
                default: 3
                description: How often a crashed trainer is restarted. Preemptions and lost nodes do not
                  count.
              activeDeadlineSeconds:
                type: integer
                maximum: 2147483647
                minimum: 1
                description: The job fails this long after it started, or was last resumed.
              ttlSecondsAfterFinished:
                type: integer
                maximum: 2147483647
                minimum: 0
                description: The RLJob is deleted this long after it ends. Its storage stays.
          status:
            description: How the run is going.
            type: object
            properties:
              step:
                type: integer
                description: The steps done.
              progress:
                type: string
                description: The steps done out of those wanted.
              reward:
                type: number
                description: The mean reward of the last batch.
              warmStart:
                type: object
                description: The supervised steps.
                properties:
                  step:
                    type: integer
                    description: The supervised steps done.
                  steps:
                    type: integer
                    description: The supervised steps wanted.
                  loss:
                    type: number
                    description: The last step's cross-entropy, in nats a trained token.
                  secondsRemaining:
                    type: integer
                    description: The time to its last step, at the present pace.
                  replicasWanted:
                    type: boolean
                    description: Whether its end is so near that the replicas, teacher and sandboxes should
                      start.
              teacher:
                type: object
                description: The teacher, and how far the policy is from it.
                properties:
                  kl:
                    type: number
                    description: The last batch's KL divergence from the teacher, in nats a sampled token.
                  ready:
                    type: integer
                    description: The teacher's pods that take requests, if the job runs them.
              throughput:
                type: object
                description: How fast the run goes.
                properties:
                  tokensPerSecond:
                    type: integer
                    description: Generated tokens that reached the learner, over the last few steps.
                  stepSeconds:
                    type: number
                    description: The mean time between the last few steps.
                  secondsRemaining:
                    type: integer
                    description: The time to the last step, at this pace.
                  bottleneck:
                    enum:
                    - Inference
                    - Rewards
                    - Trainer
                    - Storage
                    - Agents
                    - Sandboxes
                    type: string
                    description: The part that the others have waited for most. `Rewards` includes the
                      environment and the teacher.
              policy:
                type: object
                description: The policy, and how closely the replicas follow it.
                properties:
                  version:
                    type: integer
                    description: The newest version. The untrained policy is 0.
                  syncSeconds:
                    type: number
                    description: The time from the last optimiser step until the replicas served its version.
                  staleness:
                    type: number
                    description: The mean age of the last batch's samples, in versions.
                  mismatchKL:
                    type: number
                    description: How far the trainer's probabilities were from the sampler's in the last
                      batch.
              learner:
                type: object
                description: The way in which the last update was computed.
                properties:
                  mode:
                    enum:
                    - Compiled
                    - Packed
                    - Alone
                    type: string
                    description: How samples go through the model. `Compiled`, the fastest, is for GPUs.
                      `Packed` is the same without compiling. `Alone`, one sample at a time, is many times
                      slower.
                  slowBecause:
                    type: string
                    description: Why it is slower than this hardware allows, if it is.
              inference:
                type: object
                description: The vLLM replicas.
                properties:
                  replicas:
                    type: integer
                    description: The replicas that exist.
                  ready:
                    type: integer
                    description: The replicas that take traffic.
                  summary:
                    type: string
                    description: Ready replicas out of those wanted.
                  selector:
                    type: string
                    description: The label selector of the inference pods, for autoscalers.
                  pods:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                          description: The replica's pod.
                        version:
                          type: integer
                          description: The newest version that it serves.
                        verified:
                          type: boolean
                          description: Whether it has reproduced the learner's logprobs.
                    description: The replicas that the coordinator knows.
              agent:
                type: object
                description: The agent's episodes, while the job runs.
                properties:
                  running:
                    type: integer
                    description: The episodes that are being played.
                  waiting:
                    type: integer
                    description: The episodes that wait for a free place.
                  sandboxes:
                    type: integer
                    description: The sandbox pods that take episodes.
              routerReplay:
                type: object
                description: Routing replay, once it has been asked for.
                properties:
                  active:
                    type: boolean
                    description: Whether the last batch was trained with the sampler's routing.
                  agreement:
                    type: number
                    description: The share of replayed routing decisions that the trainer would have made
                      anyway.
                  unrecorded:
                    type: number
                    description: The share of tokens that had no record, and so used the trainer's own
                      router.
              evaluation:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      description: The held-out set.
                    step:
                      type: integer
                      description: The version that was evaluated.
                    reward:
                      type: number
                      description: The mean reward.
                    passAtK:
                      type: number
                      description: The share of prompts where at least one of `k` samples reached `passReward`.
                    k:
                      type: integer
                      description: The samples for each prompt.
                    unscored:
                      type: integer
                      description: The samples that are left out of these figures, as they could not be
                        scored.
                    prompts:
                      type: integer
                      description: The prompts that `reward` rests on.
                    passPrompts:
                      type: integer
                      description: 'The prompts that `passAtK` rests on: fewer only if `passOn` did not
                        apply to all.'
                    totalPrompts:
                      type: integer
                      description: The prompts that were to be evaluated.
                    teacherKL:
                      type: number
                      description: The KL divergence from the teacher, in nats a sampled token. It needs
                        a temperature.
                    standardError:
                      type: number
                      description: Of `reward`, over its prompts. It needs at least two.
                    rewards:
                      type: object
                      description: Each reward's own mean, unweighted, by name.
                      additionalProperties:
                        type: number
                    completionLength:
                      type: number
                      description: The mean length of a completion, in tokens.
                    maxCompletionLength:
                      type: integer
                      description: The length of the longest.
                    truncated:
                      type: number
                      description: The share of samples that ran out of tokens.
                description: The newest result on each held-out set.
              warnings:
                type: array
                items:
                  type: object
                  properties:
                    reason:
                      type: string
                      description: What is going wrong, in one word.
                    step:
                      type: integer
                      description: The step at which it was found.
                    message:
                      type: string
                      description: The evidence, and what to try.
                description: The signs that learning has gone wrong, oldest first. Each stays for the
                  rest of the job.
              checkpoint:
                type: object
                description: The newest checkpoint.
                properties:
                  step:
                    type: integer
                    description: The step of the newest checkpoint. It is 0 for one of the warm start.
                  bestStep:
                    type: integer
                    description: The step that scored highest on the first held-out set. Its checkpoint
                      is kept.
              output:
                type: object
                description: The run's results.
                properties:
                  location:
                    type: string
                    description: Where the result, checkpoints and metrics are.
              observedGeneration:
                type: integer
                description: The generation of the spec that this status describes.
              phase:
                enum:
                - Pending
                - Starting
                - Running
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job is in its life.
              message:
                type: string
                description: Why the job waits or failed, and what to do about it.
              attempt:
                type: integer
                description: How many times the trainer has been started.
              restarts:
                type: integer
                description: The restarts that count against `backoffLimit`.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      description: Scheduled, Ready, Progressing, SettingsApplied, Suspended, Complete
                        or Failed.
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                      description: Whether it holds.
                    reason:
                      type: string
                      description: Why, in one word.
                    message:
                      type: string
                      description: Why, for people.
                    lastTransitionTime:
                      type: string
                      format: date-time
                      description: When `status` last changed.
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that it describes.
                  required:
                  - type
                description: For `kubectl wait` and other programs.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              admission:
                type: object
                description: The job's place in a Kueue queue, while it waits there or runs.
                properties:
                  queue:
                    type: string
                    description: The LocalQueue.
                  workload:
                    type: string
                    description: The Workload with which the job asks for all its pods.
                  admitted:
                    type: boolean
                    description: Whether the job has its quota, and so may have pods.
                  clusterQueue:
                    type: string
                    description: The ClusterQueue whose quota it has.
                  flavors:
                    type: array
                    items:
                      type: string
                    description: The ResourceFlavors that its pods run on.
              images:
                type: object
                description: The operator's defaults when the job first started. An upgrade leaves them
                  alone.
                properties:
                  sidecar:
                    type: string
                    description: The sidecar's image.
                  trainer:
                    type: string
                    description: The trainer's image, unless `trainer.image` is set.
                  vllm:
                    type: string
                    description: vLLM's image, unless `inference.image` is set.
                  teacher:
                    type: string
                    description: vLLM's image for a teacher that the job runs, unless `teacher.image`
                      is set.
              serviceAccount:
                type: string
                description: That of the last trainer, with which the command reads `storage.url` while
                  there is none.
              edits:
                type: object
                description: What the operator needs to keep an edit from failing the job.
                properties:
                  proven:
                    type: string
                    description: A digest of the live fields with which the last step was made.
                  restarts:
                    type: integer
                    description: The restarts until that step. Those that a failed edit caused are taken
                      back.
                  untried:
                    type: boolean
                    description: Whether those fields have been edited since.
                  failedAttempt:
                    type: integer
                    description: The attempt that an edit ended, if one has since.
                  failedGeneration:
                    type: integer
                    description: The generation of the spec that cannot run.
              evictions:
                type: array
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      description: The pod of a replica or teacher, or `trainer` for any of the trainer's.
                    count:
                      type: integer
                      description: Its evictions in a row.
                    last:
                      type: string
                      description: The UID of the pod that was last evicted, or the trainer's attempt.
                    step:
                      type: integer
                      description: 'The steps done by then: for the trainer, those that a checkpoint had.'
                    revision:
                      type: string
                      description: A digest of that pod's live fields. An edit of them starts a new count.
                description: The pods that a node has evicted for their disk or memory.
              autoscale:
                type: object
                description: What `inference.autoscale` has decided.
                properties:
                  replicas:
                    type: integer
                    description: The replicas that the job asks for.
                  specReplicas:
                    type: integer
                    description: '`spec.inference.replicas` when last seen. An edit of it takes effect
                      at once.'
                  reason:
                    type: string
                    description: 'The last decision: `ScaledUp` or `ScaledDown`.'
                  message:
                    type: string
                    description: The evidence for it.
                  lastScaleTime:
                    type: string
                    format: date-time
                    description: When it was made.
                  note:
                    type: string
                    description: Why the job does not grow now, if the learner waits for inference or
                      replicas are missing.
                  spareSince:
                    type: string
                    format: date-time
                    description: Since when fewer replicas would have done.
                  regrowths:
                    type: integer
                    description: How often it has grown right after shrinking. Each time doubles the wait
                      before a shrink.
              chat:
                type: object
                description: How to talk to the policy while it trains.
                properties:
                  url:
                    type: string
                    description: The base URL of the OpenAI API. Its models are `policy` and `base`.
                  secretName:
                    type: string
                    description: The Secret whose key `chat` is the API key.
              submitter:
                type: string
                description: The user who created the job, if that is known.
              usage:
                type: object
                description: The GPU time that its pods have held. A job that an older release started
                  has none.
                properties:
                  gpuHours:
                    type: number
                    description: The GPU hours until `time`, over all attempts.
                  gpuSeconds:
                    type: integer
                    description: The same, without rounding.
                  gpus:
                    type: integer
                    description: The GPUs that the run has held since `time`. At 0, the figures are up
                      to date.
                  time:
                    type: string
                    format: date-time
                    description: When they were counted.
              startTime:
                type: string
                format: date-time
                description: When the job started, or was last resumed or admitted.
              lastStepTime:
                type: string
                format: date-time
                description: When `step` last changed, the trainer began to run, or it was `Evaluating`.
              retryTime:
                type: string
                format: date-time
                description: When a job that released its pods, because only some of them fitted, tries
                  again at the latest.
              release:
                type: object
                description: Its releases since it last had all the pods that it needs.
                properties:
                  count:
                    type: integer
                    description: How often in a row the job has released its pods.
                  time:
                    type: string
                    format: date-time
                    description: When it last did.
              completionTime:
                type: string
                format: date-time
                description: When the job succeeded or failed.
