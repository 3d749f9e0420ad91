{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rljob.clusterName" . }}-view
  labels:
    {{- include "rljob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [rljob.dev]
    resources: [rljobs, rljobs/status, rljobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "rljob.clusterName" . }}-edit
  labels:
    {{- include "rljob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [rljob.dev]
    resources: [rljobs, rljobs/scale]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
