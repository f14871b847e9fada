{{- define "paceline.prometheusConfig" -}}
global:
  scrape_interval: {{ .Values.prometheus.scrapeIntervalSeconds }}s
rule_files: [/etc/paceline/alerts.yaml]
{{- with .Values.prometheus.alertmanagers }}
alerting: {alertmanagers: [static_configs: [targets: {{ toJson . }}]]}
{{- end }}
scrape_configs:
  # Only pods of this namespace can speak for a node.
  - job_name: paceline
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [{{ .Release.Namespace | quote }}]}
        selectors: [{role: pod, label: app.kubernetes.io/name=paceline}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      {{- include "paceline.serviceLabels" . | include "paceline.asPrometheusSpellsIt" | nindent 6 }}
  - job_name: paceline-worker
    sample_limit: 5000
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: paceline.dev/gang, field: status.phase=Running}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: paceline, action: keep}
      {{- include "paceline.workerLabels" . | include "paceline.asPrometheusSpellsIt" | nindent 6 }}
    metric_relabel_configs:
      {{- include "paceline.workerMetrics" . | include "paceline.asPrometheusSpellsIt" | nindent 6 }}
{{- end }}
{{- if not .Values.prometheus.url }}
{{- $me := list . "prometheus" .Values }}
{{- include "paceline.account" $me }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" $me }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: v1
kind: ConfigMap
{{ include "paceline.metadata" $me }}
data:
  prometheus.yml: | {{- include "paceline.prometheusConfig" . | nindent 4 }}
  alerts.yaml: {{ .Files.Get "alerts.yaml" | quote }}
{{- with .Values.prometheus.viewers }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "paceline.metadata" (list $ "viewers") }}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["paceline-prometheus:9090"], verbs: [get]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-device-profiles, paceline-suspect-nodes, paceline-usage]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "paceline.metadata" (list $ "viewers") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paceline-viewers}
subjects: {{ toJson . }}
{{- end }}
---
apiVersion: v1
kind: Service
{{ include "paceline.metadata" $me }}
spec:
  selector: {{- include "paceline.selector" $me | nindent 4 }}
  ports:
    - {name: http, port: 9090}
---
apiVersion: apps/v1
kind: Deployment
{{ include "paceline.metadata" $me }}
spec:
  selector:
    matchLabels: {{- include "paceline.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paceline.podLabels" $me | nindent 8 }}
      annotations:
        checksum/config: {{ include "paceline.prometheusConfig" . | cat (.Files.Get "alerts.yaml") | sha256sum }}
    spec:
      {{- include "paceline.pod" $me | nindent 6 }}
      containers:
        {{- with .Values.prometheus }}
        - name: prometheus
          image: {{ printf "%s:%s" .image.repository .image.tag | quote }}
          {{- include "paceline.lockedDown" $ | nindent 10 }}
          command:
            - /bin/prometheus
            - --config.file=/etc/paceline/prometheus.yml
            - --storage.tsdb.path=/data
            - --storage.tsdb.retention.time={{ .retention }}
          ports:
            - {name: http, containerPort: 9090}
          startupProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{ toJson .resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/paceline, readOnly: true}
            - {name: data, mountPath: /data}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: paceline-prometheus}
        - name: data
          emptyDir: {}
{{- end }}
