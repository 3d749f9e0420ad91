apiVersion: v1
kind: ConfigMap
metadata: {{- include "rljob.metadata" . | nindent 2 }}
data:
  config.yaml: | {{- include "rljob.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rljob.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "rljob.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rljob.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "rljob.config" . | sha256sum }}
        {{- with .Values.operator.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "rljob.name" . }}
      enableServiceLinks: false
      securityContext: {{ toJson .Values.operator.podSecurityContext }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $field, $value := pick .Values.operator "nodeSelector" "tolerations" "priorityClassName" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "rljob.selector" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ quote .Values.images.operator }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [python, -m, rljob_operator, --config=/etc/rljob/config.yaml]
          env:
            - {name: USER, value: rljob} # kopf needs a name for a user with no passwd entry
          ports:
            - {name: health, containerPort: 8081}
          readinessProbe:
            httpGet: {port: health, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: health, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.operator.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/rljob, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ include "rljob.name" . }}}
