{{- /* Whoever may view or edit a namespace's workloads may do the same with its TrainingJobs. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" (list . "view") }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [paceline.dev]
    resources: [trainingjobs, trainingjobs/status, trainingjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" (list . "edit") }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [paceline.dev]
    resources: [trainingjobs, trainingjobs/scale]
    verbs: [create, update, patch, delete, deletecollection]
---
{{- /* For `paceline nodes`. It shows nobody's jobs or usage. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" (list . "nodes") }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
  # So that `submit` can say whether a job's workers will share their outputs.
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [paceline-nodes, paceline-device-profiles]
    verbs: [get]
