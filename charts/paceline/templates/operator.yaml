{{- $me := list . "operator" .Values }}
{{- include "paceline.account" $me }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" $me }}
rules:
  # The last two are for ttlSecondsAfterFinished, to suspend, and to settle an interrupted submission.
  - {apiGroups: [paceline.dev], resources: [trainingjobs], verbs: [get, list, watch, patch, delete]}
  # Finalizers, because a pod's owner reference blocks the job's deletion.
  - {apiGroups: [paceline.dev], resources: [trainingjobs/status, trainingjobs/finalizers], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [services, events], verbs: [create]}
  # A kubelet reports a failed mount only in an Event.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # For logs and suspect nodes. A dry run also tells whether one that a pod lacked exists by now.
  - {apiGroups: [""], resources: [configmaps], verbs: [create]}
  {{- if .Values.operator.keepLogs }}
  # To copy the end of an attempt's logs into a ConfigMap, and to delete the oldest of those.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], verbs: [delete]}
  {{- end }}
  # A key and a policy for each MPI job. It can read neither.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  # To say why a job cannot have pods, and to give the quota to the most urgent.
  - {apiGroups: [""], resources: [persistentvolumeclaims, resourcequotas], verbs: [get]}
  # A claim of the default class for the outputs of a job that names none.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [create]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  # To start one process for each GPU that a trainer claims.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates]
    verbs: [get]
  # For a team's limits on time.
  - {apiGroups: [paceline.dev], resources: [teamquotas], verbs: [list, watch]}
  # After a lost node, the old attempt's group would keep its quota.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [delete]}
  # To notice a node that has stopped reporting.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
{{ include "paceline.roleBinding" $me }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "paceline.metadata" $me }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [paceline-operator], verbs: [get, update]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-suspect-nodes]
    verbs: [list, watch, update]
---
{{ include "paceline.budget" $me }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "paceline.metadata" $me }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "paceline.selector" $me | nindent 6 }}
  template:
    metadata:
      labels: {{- include "paceline.podLabels" $me | nindent 8 }}
    spec:
      {{- include "paceline.pod" $me | nindent 6 }}
      {{- include "paceline.spread" $me | nindent 6 }}
      containers:
        - name: operator
          {{- include "paceline.service" . | nindent 10 }}
          {{- include "paceline.leaseHolder" . | nindent 10 }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            {{- include "paceline.prometheusFlags" . | nindent 12 }}
            {{- include "paceline.leaseFlags" . | nindent 12 }}
            - --{{ if not .Values.operator.keepLogs }}no-{{ end }}keep-logs
          resources: {{ toJson .Values.operator.resources }}
          volumeMounts: {{- include "paceline.prometheusMounts" . | nindent 12 }}
      volumes: {{- include "paceline.prometheusVolume" . | default "[]" | nindent 8 }}
