{{- if .Values.monitoring.dashboard.enabled }}
{{- $dashboard := .Files.Get "files/dashboard.yaml" | fromYaml }}
{{- $job := `namespace="$namespace", rljob="$rljob"` }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- $y := 0 }}
{{- range $row := $dashboard.rows }}
  {{- $at := dict "x" 0 "y" $y "w" 24 "h" 1 }}
  {{- $panels = append $panels (dict "id" (add1 (len $panels)) "type" "row" "title" $row.title "gridPos" $at) }}
  {{- $width := div 24 $row.columns }}
  {{- range $index, $panel := $row.panels }}
    {{- $at = dict "x" (mul $width (mod $index $row.columns)) "y" (add1 (add $y (mul $row.height (div $index $row.columns)))) "w" $width "h" $row.height }}
    {{- $targets := list }}
    {{- range $legend, $query := $panel.queries }}
      {{- $target := dict "refId" (print "Q" (len $targets)) "expr" (replace "JOB" $job $query) "legendFormat" $legend "datasource" $source }}
      {{- $targets = append $targets (merge $target (dict "instant" (eq $row.type "stat"))) }}
    {{- end }}
    {{- $fields := dict "defaults" (dict "unit" (default "none" $panel.unit) "color" (dict "mode" "palette-classic")) }}
    {{- $whole := dict "id" (add1 (len $panels)) "type" $row.type "gridPos" $at "datasource" $source "targets" $targets "fieldConfig" $fields }}
    {{- $panels = append $panels (merge $whole (omit $panel "queries" "unit")) }}
  {{- end }}
  {{- $y = add $at.y $at.h }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rljob.monitoringMetadata" (list . "dashboard" .Values.monitoring.dashboard) | nindent 2 }}
data:
  rljob.json: {{ set (omit $dashboard "rows") "panels" $panels | toJson | quote }}
{{- end }}
