{{- if .Values.monitoring.podMonitor.enabled }}
{{- $monitor := .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rljob.monitoringMetadata" (list . "jobs" $monitor) | nindent 2 }}
spec:
  {{- with .Values.watchNamespaces }}
  namespaceSelector: {matchNames: {{ toJson . }}}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchExpressions:
      - {key: rljob.dev/role, operator: In, values: [trainer, inference]}
  podMetricsEndpoints:
    {{- range list "coordinator" "sidecar" }}
    - port: {{ . }}
      interval: {{ $monitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_rljob_dev_job], targetLabel: rljob, action: replace}
        - {sourceLabels: [__meta_kubernetes_pod_label_rljob_dev_role], targetLabel: role, action: replace}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "rljob.monitoringMetadata" (list . "operator" $monitor) | nindent 2 }}
spec:
  namespaceSelector: {matchNames: [{{ quote .Release.Namespace }}]}
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: health
      interval: {{ $monitor.interval }}
      honorLabels: true # a series about a job keeps that job's namespace
{{- end }}
