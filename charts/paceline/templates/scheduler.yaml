{{- define "paceline.kubeSchedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  resourceName: paceline-kube-scheduler
  resourceNamespace: {{ .Release.Namespace | quote }}
  {{- with .Values.leaderElection }}
  leaseDuration: {{ .leaseDurationSeconds }}s
  renewDeadline: {{ .renewDeadlineSeconds }}s
  retryPeriod: {{ .retryPeriodSeconds }}s
  {{- end }}
# The default 50 requests a second would bound how fast gangs start.
clientConnection: {qps: 1000, burst: 2000}
# Or, above 100 nodes, the planned node might not be among those offered.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: paceline
    plugins:
      # It evicts pod by pod, and ignores the extender. The planner evicts whole gangs.
      postFilter:
        disabled: [{name: DefaultPreemption}]
extenders:
  - urlPrefix: http://127.0.0.1:8888
    filterVerb: filter
    prioritizeVerb: prioritize
    # Ten points then count 2,000, against at most 1,200 from the built-in plugins.
    weight: 20
    nodeCacheCapable: true
{{- end }}
{{- $me := list . "scheduler" .Values }}
{{- include "paceline.account" $me }}
{{- range list "kube-scheduler" "volume-scheduler" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "paceline.clusterMetadata" (list $ .) }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:{{ . }}"}
{{ include "paceline.subject" $me }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" $me }}
# Reading pods, nodes, budgets and volumes comes with system:kube-scheduler.
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [paceline.dev], resources: [teamquotas], verbs: [list, watch]}
  - {apiGroups: [paceline.dev], resources: [teamquotas/status], verbs: [patch]}
  # Each namespace's part of the queue, for `paceline queue`. Creating cannot be limited by name.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [paceline-queue], verbs: [list, watch, patch, delete]}
  # What each namespace may know of its team and its usage.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [paceline-team], verbs: [list, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [paceline-namespace-usage], verbs: [patch]}
  # For gangs that take their size from their Job.
  - {apiGroups: [batch], resources: [jobs], verbs: [list, watch]}
  # Before 1.34 that role lacks these, and a refusal would hide that they are not served.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceslices]
    verbs: [list, watch]
---
{{ include "paceline.roleBinding" $me }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "paceline.metadata" $me }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [paceline-planner, paceline-kube-scheduler]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-workloads, paceline-usage, paceline-nodes]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-device-profiles, paceline-suspect-nodes]
    verbs: [list, watch]
---
apiVersion: v1
kind: ConfigMap
{{ include "paceline.metadata" $me }}
data:
  config.yaml: | {{- include "paceline.kubeSchedulerConfig" . | nindent 4 }}
---
{{ include "paceline.budget" $me }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "paceline.metadata" $me }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: {{- include "paceline.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paceline.podLabels" $me | nindent 8 }}
      annotations:
        checksum/config: {{ include "paceline.kubeSchedulerConfig" . | sha256sum }}
    spec:
      {{- include "paceline.pod" $me | nindent 6 }}
      {{- include "paceline.spread" $me | nindent 6 }}
      containers:
        - name: scheduler
          {{- include "paceline.service" . | nindent 10 }}
          {{- include "paceline.leaseHolder" . | nindent 10 }}
          args:
            - scheduler
            - --namespace={{ .Release.Namespace }}
            {{- include "paceline.prometheusFlags" . | nindent 12 }}
            {{- include "paceline.leaseFlags" . | nindent 12 }}
            - --queue-order={{ .Values.scheduler.queueOrder }}
            - --restart-seconds={{ .Values.scheduler.restartSeconds }}
            - --bind-seconds={{ .Values.scheduler.bindSeconds }}
            - --{{ if not .Values.scheduler.autoscaling }}no-{{ end }}autoscaling
          resources: {{ toJson .Values.scheduler.resources }}
          volumeMounts: {{- include "paceline.prometheusMounts" . | nindent 12 }}
        {{- with .Values.scheduler.kubeScheduler }}
        - name: kube-scheduler
          {{- /* Vendors add suffixes such as +k3s1, which no image has. Argo CD gives no patch number. */}}
          {{- $cluster := regexFind "[0-9]+(\\.[0-9]+){1,2}" $.Capabilities.KubeVersion.Version | semver }}
          {{- $version := printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch }}
          image: {{ printf "%s:%s" .image.repository (.image.tag | default $version) | quote }}
          {{- include "paceline.lockedDown" $ | nindent 10 }}
          command:
            - /usr/local/bin/kube-scheduler
            - --config=/etc/paceline/config.yaml
            # It serves only its probe, and so needs no right to read kube-system.
            - --authentication-skip-lookup
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: 10259, scheme: HTTPS}
            initialDelaySeconds: 20
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{ toJson .resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/paceline, readOnly: true}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: paceline-scheduler}
        {{- include "paceline.prometheusVolume" . | nindent 8 }}
