# For `promtool test rules`. Each job is named for what happens to it. A point a minute.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'rljob_operator_job_stalled{namespace="ml", rljob="trainer-gone"}', values: 1+0x40}
      - {series: 'rljob_operator_job_stalled{namespace="ml", rljob="brief"}', values: 0+0x27 1+0x3 0+0x10}
      - {series: 'rljob_operator_job_stalled{namespace="ml", rljob="suspended"}', values: 1+0x28 stale}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="healthy"}', values: 0+60x40}
      - {series: 'rljob_step{namespace="ml", rljob="healthy"}', values: 0+1x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="healthy"}', values: 100+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="stuck"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="stuck"}', values: 0+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="stuck"}', values: 100+0x40}
      - {series: 'rljob_evaluation_hold{namespace="ml", rljob="stuck"}', values: 1+0x5 0+0x34}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="evaluating"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="evaluating"}', values: 3+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="evaluating"}', values: 100+0x40}
      - {series: 'rljob_evaluation_hold{namespace="ml", rljob="evaluating"}', values: 1+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="has-evaluated"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="has-evaluated"}', values: 3+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="has-evaluated"}', values: 100+0x40}
      - {series: 'rljob_evaluation_hold{namespace="ml", rljob="has-evaluated"}', values: 1+0x22 0+0x17}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="long-steps"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="long-steps"}', values: 3+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="long-steps"}', values: 100+0x40}
      - {series: 'rljob_step_duration_seconds{namespace="ml", rljob="long-steps"}', values: 900+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="last-evaluation"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="last-evaluation"}', values: 100+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="last-evaluation"}', values: 100+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="suspended"}', values: 0+0x28 stale}
      - {series: 'rljob_step{namespace="ml", rljob="suspended"}', values: 3+0x28 stale}
      - {series: 'rljob_target_steps{namespace="ml", rljob="suspended"}', values: 100+0x28 stale}
    alert_rule_test:
      - eval_time: 31m
        alertname: RLJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rljob: trainer-gone}
            exp_annotations:
              summary: RLJob ml/trainer-gone makes no progress.
              description: "`kubectl describe rljob -n ml trainer-gone` says what it waits for."
          - exp_labels: {severity: warning, namespace: ml, rljob: stuck}
            exp_annotations:
              summary: RLJob ml/stuck makes no progress.
              description: "`kubectl describe rljob -n ml stuck` says what it waits for."

  - interval: 1m
    input_series:
      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="warming"}', values: 0+60x40}
      - {series: 'rljob_step{namespace="ml", rljob="warming"}', values: 0+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="warming"}', values: 100+0x40}
      - {series: 'rljob_warm_start_step{namespace="ml", rljob="warming"}', values: 0+1x40}
      - {series: 'rljob_warm_start_target_steps{namespace="ml", rljob="warming"}', values: 50+0x40}
      - {series: 'rljob_warm_start_remaining_seconds{namespace="ml", rljob="warming"}', values: 3000-60x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="long-supervised-steps"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="long-supervised-steps"}', values: 0+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="long-supervised-steps"}', values: 100+0x40}
      - {series: 'rljob_warm_start_step{namespace="ml", rljob="long-supervised-steps"}', values: 3+0x40}
      - {series: 'rljob_warm_start_target_steps{namespace="ml", rljob="long-supervised-steps"}', values: 50+0x40}
      - {series: 'rljob_warm_start_remaining_seconds{namespace="ml", rljob="long-supervised-steps"}', values: 42300+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="stuck-warm-start"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="stuck-warm-start"}', values: 0+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="stuck-warm-start"}', values: 0+0x40}
      - {series: 'rljob_warm_start_step{namespace="ml", rljob="stuck-warm-start"}', values: 3+0x40}
      - {series: 'rljob_warm_start_target_steps{namespace="ml", rljob="stuck-warm-start"}', values: 50+0x40}
      - {series: 'rljob_warm_start_remaining_seconds{namespace="ml", rljob="stuck-warm-start"}', values: 94+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="stuck-after-it"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="stuck-after-it"}', values: 0+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="stuck-after-it"}', values: 100+0x40}
      - {series: 'rljob_warm_start_step{namespace="ml", rljob="stuck-after-it"}', values: 50+0x40}
      - {series: 'rljob_warm_start_target_steps{namespace="ml", rljob="stuck-after-it"}', values: 50+0x40}
      - {series: 'rljob_warm_start_remaining_seconds{namespace="ml", rljob="stuck-after-it"}', values: 0+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="evaluating-after-it"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="evaluating-after-it"}', values: 0+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="evaluating-after-it"}', values: 0+0x40}
      - {series: 'rljob_warm_start_step{namespace="ml", rljob="evaluating-after-it"}', values: 50+0x40}
      - {series: 'rljob_warm_start_target_steps{namespace="ml", rljob="evaluating-after-it"}', values: 50+0x40}
      - {series: 'rljob_warm_start_remaining_seconds{namespace="ml", rljob="evaluating-after-it"}', values: 0+0x40}

      - {series: 'rljob_last_step_timestamp_seconds{namespace="ml", rljob="left-it-out"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="left-it-out"}', values: 100+0x40}
      - {series: 'rljob_target_steps{namespace="ml", rljob="left-it-out"}', values: 100+0x40}
      - {series: 'rljob_warm_start_step{namespace="ml", rljob="left-it-out"}', values: 0+0x40}
      - {series: 'rljob_warm_start_target_steps{namespace="ml", rljob="left-it-out"}', values: 50+0x40}
    alert_rule_test:
      - eval_time: 31m
        alertname: RLJobStalled
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rljob: stuck-warm-start}
            exp_annotations:
              summary: RLJob ml/stuck-warm-start makes no progress.
              description: "`kubectl describe rljob -n ml stuck-warm-start` says what it waits for."
          - exp_labels: {severity: warning, namespace: ml, rljob: stuck-after-it}
            exp_annotations:
              summary: RLJob ml/stuck-after-it makes no progress.
              description: "`kubectl describe rljob -n ml stuck-after-it` says what it waits for."

  - interval: 1m
    input_series:
      - {series: 'rljob_mismatch_kl{namespace="ml", rljob="healthy"}', values: 0.0004+0x40}
      - {series: 'rljob_mismatch_kl{namespace="ml", rljob="drifting"}', values: 0.05+0x40}
      - {series: 'rljob_mismatch_kl{namespace="ml", rljob="brief"}', values: 0.0004+0x27 0.05+0x5}
      - {series: 'rljob_mismatch_kl{namespace="ml", rljob="finished"}', values: 0.05+0x28 stale}
      - {series: 'rljob_replicas{namespace="ml", rljob="healthy", state="Ready"}', values: 2+0x40}
      - {series: 'rljob_replicas{namespace="ml", rljob="healthy", state="Wrong"}', values: 0+0x40}
      - {series: 'rljob_replicas{namespace="ml", rljob="wrong", state="Wrong"}', values: 1+0x40}
    alert_rule_test:
      - eval_time: 31m
        alertname: RLJobMismatch
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rljob: drifting}
            exp_annotations:
              summary: RLJob ml/drifting trains on samples that are far from its policy.
              description: >-
                The mismatch KL is 0.05. Lower sync.maxStaleness or training.learningRate.
                For a mixture of experts, set routerReplay.enabled.
      - eval_time: 31m
        alertname: RLJobReplicaWrong
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rljob: wrong}
            exp_annotations:
              summary: RLJob ml/wrong has a replica that does not serve the trainer's policy.
              description: >-
                It is out of service. `kubectl describe rljob -n ml wrong` has the cause among
                its events.

  - interval: 1m
    input_series:
      - {series: 'rljob_samples_total{namespace="ml", rljob="healthy", outcome="scored"}', values: 0+99x40}
      - {series: 'rljob_samples_total{namespace="ml", rljob="healthy", outcome="failed"}', values: 0+1x40}
      - {series: 'rljob_step{namespace="ml", rljob="healthy"}', values: 0+1x40}

      - {series: 'rljob_samples_total{namespace="ml", rljob="no-rewards", outcome="inapplicable"}', values: 0+99x40}
      - {series: 'rljob_samples_total{namespace="ml", rljob="no-rewards", outcome="failed"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="no-rewards"}', values: 0+1x40}

      - {series: 'rljob_samples_total{namespace="ml", rljob="warming", outcome="failed"}', values: 0+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="warming"}', values: 0+0x40}

      - {series: 'rljob_samples_total{namespace="ml", rljob="flaky", outcome="scored"}', values: 0+70x40}
      - {series: 'rljob_samples_total{namespace="ml", rljob="flaky", outcome="failed"}', values: 0+30x40}
      - {series: 'rljob_step{namespace="ml", rljob="flaky"}', values: 0+1x40}

      - {series: 'rljob_samples_total{namespace="ml", rljob="outage", outcome="failed"}', values: 64+0x40}
      - {series: 'rljob_holdup{namespace="ml", rljob="outage", reason="RewardsFailing"}', values: 1+0x40}
      - {series: 'rljob_step{namespace="ml", rljob="outage"}', values: 5+0x40}

      - {series: 'rljob_samples_total{namespace="ml", rljob="finished", outcome="failed"}', values: 0+30x28 stale}
      - {series: 'rljob_step{namespace="ml", rljob="finished"}', values: 0+1x28 stale}
    alert_rule_test:
      - eval_time: 31m
        alertname: RLJobRewardFailures
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ml, rljob: flaky}
            exp_annotations:
              summary: RLJob ml/flaky cannot score many of its samples.
              description: "`kubectl describe rljob -n ml flaky` has the reward's error."
          - exp_labels: {severity: warning, namespace: ml, rljob: outage}
            exp_annotations:
              summary: RLJob ml/outage cannot score many of its samples.
              description: "`kubectl describe rljob -n ml outage` has the reward's error."
