# templates/dashboard.yaml lays `rows` out as Grafana's panels. Queries are listed by their legend,
# and JOB stands for the labels of the chosen job.
uid: rljob
title: RLJob
schemaVersion: 39
refresh: 30s
graphTooltip: 1
time: {from: now-3h, to: now}
templating:
  list:
    - {name: datasource, label: Prometheus, type: datasource, query: prometheus}
    - name: namespace
      label: Namespace
      type: query
      datasource: {type: prometheus, uid: "${datasource}"}
      query: label_values(rljob_step, namespace)
      refresh: 2
    - name: rljob
      label: Job
      type: query
      datasource: {type: prometheus, uid: "${datasource}"}
      query: label_values(rljob_step{namespace="$namespace"}, rljob)
      refresh: 2

rows:
  - title: Now
    type: stat
    columns: 6
    height: 4
    panels:
      - title: Step
        queries: {step: "max(rljob_step{JOB})"}
      - title: Progress
        unit: percentunit
        queries:
          done: >-
            max(rljob_warm_start_step{JOB} / rljob_warm_start_target_steps{JOB} and rljob_step{JOB} == 0
            or rljob_step{JOB} / (rljob_target_steps{JOB} > 0))
      - title: Time left
        unit: s
        queries: {left: "max(rljob_remaining_seconds{JOB} or rljob_warm_start_remaining_seconds{JOB})"}
      - title: Since the last step
        unit: s
        queries: {since: "time() - max(rljob_last_step_timestamp_seconds{JOB})"}
      - title: Bottleneck
        options: {textMode: name}
        queries: {"{{part}}": "max by (part) (rljob_bottleneck{JOB}) == 1"}
      - title: Checkpoint
        queries: {step: "max(rljob_checkpoint_step{JOB})"}

  - title: Learning
    type: timeseries
    columns: 3
    height: 8
    panels:
      - title: Reward
        queries:
          total: max(rljob_reward{JOB})
          "{{reward}}": max by (reward) (rljob_reward_part{JOB})
      - title: Evaluation
        queries:
          "{{dataset}} reward": max by (dataset) (rljob_evaluation_reward{JOB})
          "{{dataset}} pass@k": max by (dataset) (rljob_evaluation_pass_ratio{JOB})
      - title: Completion length
        queries:
          least: max(rljob_completion_tokens_min{JOB})
          mean: max(rljob_completion_tokens{JOB})
          95th percentile: max(rljob_completion_tokens_p95{JOB})
          most: max(rljob_completion_tokens_max{JOB})
      - title: Entropy
        queries: {nats a token: "max(rljob_sampled_entropy{JOB})"}
      - title: Spread
        description: Standard deviations.
        queries:
          rewards: max(rljob_reward_stddev{JOB})
          advantages: max(rljob_advantage_stddev{JOB})
      - title: Learning warnings
        description: Only once there is one. The job's status has the evidence.
        queries: {"{{reason}}": "max by (reason) (rljob_learning_warning{JOB})"}
      - title: Gradient norm
        queries: {norm: "max(rljob_gradient_norm{JOB})"}
      - title: Samples truncated or unscored
        unit: percentunit
        queries:
          truncated: max(rljob_truncated_ratio{JOB})
          reward failed: >-
            sum(rate(rljob_samples_total{JOB, outcome="failed"}[$__rate_interval]))
            / sum(rate(rljob_samples_total{JOB}[$__rate_interval]))
      - title: Work given up
        description: In this attempt.
        queries:
          discarded groups: sum(rljob_discarded_groups_total{JOB})
          dropped updates: sum(rljob_dropped_updates_total{JOB})
          skipped prompts: sum(rljob_skipped_prompts_total{JOB, reason!="Resting"} or 0 * rljob_step{JOB})

  - title: Warm start, teacher and mix
    type: timeseries
    columns: 4
    height: 8
    panels:
      - title: Supervised steps
        description: Only with warmStart.
        queries:
          done: max(rljob_warm_start_step{JOB})
          wanted: max(rljob_warm_start_target_steps{JOB})
      - title: Warm start loss
        description: Only with warmStart.
        queries: {loss: "max(rljob_warm_start_loss{JOB})"}
      - title: Teacher KL
        description: Only with a teacher.
        queries:
          training: max(rljob_teacher_kl{JOB})
          "{{dataset}}": max by (dataset) (rljob_dataset_teacher_kl{JOB})
          "{{dataset}}, held out": max by (dataset) (rljob_evaluation_teacher_kl{JOB})
      - title: Reward by dataset
        description: Only with dataset.mix.
        queries: {"{{dataset}}": "max by (dataset) (rljob_dataset_reward{JOB})"}

  - title: Sampler and trainer
    type: timeseries
    columns: 4
    height: 8
    panels:
      - title: Mismatch KL
        queries:
          in all: max(rljob_mismatch_kl{JOB})
          under one version: max(rljob_sampler_kl{JOB})
      - title: Staleness
        queries: {versions: "max(rljob_staleness_versions{JOB})"}
      - title: Policy version
        queries:
          trainer: max(rljob_step{JOB})
          "{{pod}}": max by (pod) (rljob_sidecar_policy_version{JOB})
      - title: Routing agreement
        description: Only with routerReplay.enabled.
        unit: percentunit
        queries: {agreement: "max(rljob_replay_agreement_ratio{JOB})"}

  - title: Speed
    type: timeseries
    columns: 3
    height: 8
    panels:
      - title: Tokens a second
        queries:
          trained on: max(rljob_throughput_tokens_per_second{JOB})
          generated: sum(rate(vllm:generation_tokens_total{JOB}[$__rate_interval]))
      - title: Time spent waiting for each part
        description: Counted when a step ends, so it is averaged over ten minutes.
        unit: percentunit
        queries: {"{{part}}": "sum by (part) (rate(rljob_wait_seconds_total{JOB}[10m]))"}
      - title: Step and sync time
        unit: s
        queries:
          step: max(rljob_step_duration_seconds{JOB})
          update to serving: max(rljob_sync_duration_seconds{JOB})
          of which loading in vLLM: >-
            sum(rate(rljob_sidecar_adapter_load_seconds_sum{JOB}[$__rate_interval]))
            / sum(rate(rljob_sidecar_adapter_load_seconds_count{JOB}[$__rate_interval]))

  - title: Replicas
    type: timeseries
    columns: 4
    height: 8
    panels:
      - title: Replicas
        queries: {"{{state}}": "max by (state) (rljob_replicas{JOB})"}
      - title: Sequences
        description: A queue means that the engines are full, and more replicas would help.
        queries:
          running: sum(vllm:num_requests_running{JOB})
          queued: sum(vllm:num_requests_waiting{JOB})
      - title: KV cache in use
        unit: percentunit
        queries: {"{{pod}}": "max by (pod) (vllm:kv_cache_usage_perc{JOB})"}
      - title: Prefix cache hits
        unit: percentunit
        queries:
          hits: >-
            sum(rate(vllm:prefix_cache_hits_total{JOB}[$__rate_interval]))
            / sum(rate(vllm:prefix_cache_queries_total{JOB}[$__rate_interval]))

  - title: Operator
    type: timeseries
    columns: 3
    height: 8
    panels:
      - title: Jobs
        queries: {"{{phase}}": "sum by (phase) (rljob_operator_jobs)"}
      - title: Passes a second
        queries:
          "{{result}}": sum by (result) (rate(rljob_operator_reconciles_total[$__rate_interval]))
      - title: Backlog
        queries:
          jobs that wait for a pass: sum(rljob_operator_queue_depth)
          dead watches: sum(rljob_operator_dead_watches)
