{{- if .Values.prometheus.monitors.enabled }}
{{- $interval := printf "%ds" (int .Values.prometheus.scrapeIntervalSeconds) }}
{{- $labels := .Values.prometheus.monitors.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "paceline.selectedMetadata" (list . "services" $labels) }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: paceline}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $interval }}
      relabelings: {{- include "paceline.serviceLabels" . | nindent 8 }}
{{- range .Values.prometheus.monitors.workerNamespaces | default (list "") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{- $object := include "paceline.selectedMetadata" (list $ "workers" $labels) | fromYaml }}
metadata: {{ merge (dict "namespace" .) $object.metadata | toJson }}
spec:
  namespaceSelector: {any: {{ empty . }}}
  selector:
    matchExpressions: [{key: paceline.dev/gang, operator: Exists}]
  sampleLimit: 5000
  podMetricsEndpoints:
    - port: paceline
      interval: {{ $interval }}
      relabelings: {{- include "paceline.workerLabels" . | nindent 8 }}
      metricRelabelings: {{- include "paceline.workerMetrics" . | nindent 8 }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "paceline.selectedMetadata" (list . "alerts" $labels) }}
spec: {{- .Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
