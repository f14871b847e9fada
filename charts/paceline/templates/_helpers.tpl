{{/* Each takes a list: the root context, then the component's name. Names are fixed, since a
cluster has one scheduler called `paceline`. */}}

{{- define "paceline.selector" -}}
app.kubernetes.io/name: paceline
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "paceline.labels" -}}
{{ include "paceline.selector" . }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "paceline.podLabels" -}}
{{ merge (include "paceline.labels" . | fromYaml) ((first .).Values.podLabels | default dict) | toYaml }}
{{- end }}

{{- define "paceline.clusterMetadata" -}}
metadata:
  name: paceline-{{ index . 1 }}
  labels: {{- include "paceline.labels" . | nindent 4 }}
{{- end }}

{{- define "paceline.metadata" -}}
{{ include "paceline.clusterMetadata" . }}
  namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* A third item holds the labels by which another program finds the object. */}}
{{- define "paceline.selectedMetadata" -}}
metadata:
  name: paceline-{{ index . 1 }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{ merge (dict) (index . 2) (include "paceline.labels" . | fromYaml) | toJson }}
{{- end }}

{{- define "paceline.subject" -}}
subjects:
  - kind: ServiceAccount
    name: paceline-{{ index . 1 }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* A ServiceAccount, bound to the ClusterRole of the same name. */}}
{{- define "paceline.account" -}}
apiVersion: v1
kind: ServiceAccount
{{ include "paceline.metadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "paceline.clusterMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: paceline-{{ index . 1 }}}
{{ include "paceline.subject" . }}
{{- end }}

{{- define "paceline.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "paceline.metadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: paceline-{{ index . 1 }}}
{{ include "paceline.subject" . }}
{{- end }}

{{/* A third item holds the nodeSelector and tolerations. Any others are requirements of the node. */}}
{{- define "paceline.pod" -}}
serviceAccountName: paceline-{{ index . 1 }}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift refuses a user that is not from the namespace's range, and assigns one. */}}
  {{- if not ((first .).Capabilities.APIVersions.Has "security.openshift.io/v1") }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson (index . 2).nodeSelector }}
tolerations: {{ toJson (index . 2).tolerations }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: kubernetes.io/os, operator: NotIn, values: [windows]}
            - {key: type, operator: NotIn, values: [virtual-kubelet]}
            {{- with (first .).Values.image.architectures }}
            - {key: kubernetes.io/arch, operator: In, values: {{ toJson . }}}
            {{- end }}
            {{- range $place, $requirement := . }}
            {{- if gt $place 2 }}
            - {{ toJson $requirement }}
            {{- end }}
            {{- end }}
{{- with (first .).Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Replicas stay apart where they can, and a drain takes one at a time. */}}
{{- define "paceline.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "paceline.selector" . | nindent 8 }}
{{- end }}

{{- define "paceline.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "paceline.metadata" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "paceline.selector" . | nindent 6 }}
{{- end }}

{{/* These take the root context alone. */}}

{{- define "paceline.lockedDown" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "paceline.prometheusFlags" -}}
- {{ printf "--prometheus-url=%s" (.Values.prometheus.url | default "http://paceline-prometheus:9090") | quote }}
- --poll-seconds={{ .Values.prometheus.scrapeIntervalSeconds }}
{{- if .Values.prometheus.secretName }}
- --prometheus-secret=/etc/prometheus
{{- end }}
{{- end }}

{{- define "paceline.leaseFlags" -}}
{{- with .Values.leaderElection -}}
- --lease-duration-seconds={{ .leaseDurationSeconds }}
- --renew-deadline-seconds={{ .renewDeadlineSeconds }}
- --retry-period-seconds={{ .retryPeriodSeconds }}
{{- end }}
{{- end }}

{{- define "paceline.leaseHolder" -}}
env:
  - {name: PACELINE_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
{{- end }}

{{- define "paceline.prometheusMounts" -}}
{{- if .Values.prometheus.secretName -}}
- {name: prometheus, mountPath: /etc/prometheus, readOnly: true}
{{- else -}}
[]
{{- end }}
{{- end }}

{{- define "paceline.prometheusVolume" -}}
{{- with .Values.prometheus.secretName -}}
- {name: prometheus, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}

{{- define "paceline.service" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
{{ include "paceline.lockedDown" . }}
ports:
  - {name: metrics, containerPort: 8080}
startupProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 600
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 10
{{- end }}
