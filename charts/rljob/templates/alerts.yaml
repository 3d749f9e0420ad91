{{- if .Values.monitoring.rules.enabled }}
{{- $rules := .Values.monitoring.rules }}
{{- $job := "RLJob {{ $labels.namespace }}/{{ $labels.rljob }}" }}
{{- $describe := "kubectl describe rljob -n {{ $labels.namespace }} {{ $labels.rljob }}" }}
{{- $ours := printf "namespace=~%q" (join "|" .Values.watchNamespaces | default ".+") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "rljob.monitoringMetadata" (list . "alerts" $rules) | nindent 2 }}
spec:
  # A suspended or finished job has no current series, and so no alert.
  groups:
    - name: rljob
      rules:
        - alert: RLJobStalled
          # The operator also sees a trainer that is gone. The rest holds while the operator is.
          expr: |
            count by (namespace, rljob) (
              rljob_operator_job_stalled{ {{- $ours -}} } == 1
              or (
                time() - rljob_last_step_timestamp_seconds{ {{- $ours -}} } > {{ .Values.stallSeconds }}
                and (
                  rljob_step < rljob_target_steps
                  or rljob_warm_start_step < rljob_warm_start_target_steps and rljob_step == 0
                )
                unless time() - rljob_last_step_timestamp_seconds < 10 * (
                  rljob_step_duration_seconds
                  or rljob_warm_start_remaining_seconds
                    / (rljob_warm_start_target_steps - rljob_warm_start_step > 0)
                )
                unless max_over_time(rljob_evaluation_hold[{{ .Values.stallSeconds | ceil | int }}s]) == 1
              )
            )
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $job }} makes no progress."
            description: "`{{ $describe }}` says what it waits for."
        - alert: RLJobMismatch
          expr: |
            max by (namespace, rljob) (rljob_mismatch_kl{ {{- $ours -}} }) > {{ $rules.mismatchKL }}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $job }} trains on samples that are far from its policy."
            description: >-
              The mismatch KL is {{ `{{ $value | printf "%.3g" }}` }}. Lower sync.maxStaleness or
              training.learningRate. For a mixture of experts, set routerReplay.enabled.
        - alert: RLJobReplicaWrong
          expr: |
            max by (namespace, rljob) (rljob_replicas{state="Wrong", {{ $ours }}}) > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "{{ $job }} has a replica that does not serve the trainer's policy."
            description: "It is out of service. `{{ $describe }}` has the cause among its events."
        - alert: RLJobRewardFailures
          # Rates outlast the pod by their window, which the last line cuts short.
          expr: |
            (
              sum by (namespace, rljob) (rate(rljob_samples_total{outcome="failed"}[10m]))
                / sum by (namespace, rljob) (rate(rljob_samples_total[10m])) > {{ $rules.rewardFailureRatio }}
              or max by (namespace, rljob) (rljob_holdup{reason="RewardsFailing"})
            )
            and on (namespace, rljob) rljob_step{ {{- $ours -}} }
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $job }} cannot score many of its samples."
            description: "`{{ $describe }}` has the reward's error."
{{- end }}
