{{- define "paceline.grafanaConfig" -}}
datasources.yaml: |
  apiVersion: 1
  datasources:
    - name: Prometheus
      type: prometheus
      access: proxy
      url: http://paceline-prometheus:9090
      isDefault: true
      jsonData: {timeInterval: {{ .Values.prometheus.scrapeIntervalSeconds }}s}
dashboards.yaml: |
  apiVersion: 1
  providers:
    - {name: paceline, options: {path: /etc/paceline/dashboards}}
{{- end }}
apiVersion: v1
kind: ConfigMap
{{ include "paceline.selectedMetadata" (list . "dashboards" .Values.grafana.dashboardLabels) }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  paceline-{{ base $path }}: {{ $.Files.Get $path | fromJson | toJson | quote }}
  {{- end }}
{{- if .Values.grafana.enabled }}
{{- if .Values.prometheus.url }}
{{- fail "grafana.enabled needs the bundled Prometheus. With your own, load the ConfigMap paceline-dashboards into your Grafana" }}
{{- end }}
{{- $me := list . "grafana" .Values }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "paceline.metadata" $me }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
{{ include "paceline.metadata" $me }}
data: {{- include "paceline.grafanaConfig" . | nindent 2 }}
---
apiVersion: v1
kind: Service
{{ include "paceline.metadata" $me }}
spec:
  selector: {{- include "paceline.selector" $me | nindent 4 }}
  ports:
    - {name: http, port: 3000}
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
        checksum/config: {{ include "paceline.grafanaConfig" . | sha256sum }}
    spec:
      {{- include "paceline.pod" $me | nindent 6 }}
      containers:
        {{- with .Values.grafana }}
        - name: grafana
          image: {{ printf "%s:%s" .image.repository .image.tag | quote }}
          {{- include "paceline.lockedDown" $ | nindent 10 }}
          env:
            # Whoever reaches it may look, and nobody can log in: there is no password to keep.
            - {name: GF_AUTH_ANONYMOUS_ENABLED, value: "true"}
            - {name: GF_AUTH_DISABLE_LOGIN_FORM, value: "true"}
            - {name: GF_AUTH_BASIC_ENABLED, value: "false"}
            - {name: GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION, value: "true"}
            - {name: GF_ANALYTICS_REPORTING_ENABLED, value: "false"}
            - {name: GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH, value: /etc/paceline/dashboards/paceline-cluster.json}
          ports:
            - {name: http, containerPort: 3000}
          readinessProbe:
            httpGet: {path: /api/health, port: http}
          resources: {{ toJson .resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/grafana/provisioning/datasources/paceline.yaml, subPath: datasources.yaml}
            - {name: config, mountPath: /etc/grafana/provisioning/dashboards/paceline.yaml, subPath: dashboards.yaml}
            - {name: dashboards, mountPath: /etc/paceline/dashboards}
            - {name: data, mountPath: /var/lib/grafana}
            - {name: scratch, mountPath: /tmp}
        {{- end }}
      volumes:
        - {name: config, configMap: {name: paceline-grafana}}
        - {name: dashboards, configMap: {name: paceline-dashboards}}
        - {name: data, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
{{- end }}
