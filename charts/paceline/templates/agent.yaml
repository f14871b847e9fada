{{- $me := list . "agent" .Values.agent }}
{{- include "paceline.account" $me }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "paceline.clusterMetadata" $me }}
rules:
  # To learn its zone, who shares its rack, and whether its node offers GPUs.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list]}
---
{{ include "paceline.roleBinding" $me }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "paceline.metadata" $me }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
# Its endpoints are the list of agents: whom each may probe, and whom it serves.
apiVersion: v1
kind: Service
{{ include "paceline.metadata" $me }}
spec:
  clusterIP: None
  selector: {{- include "paceline.selector" $me | nindent 4 }}
  ports:
    - {name: metrics, port: 8080}
{{- /* A DaemonSet has one runtime class, and NVIDIA's exists only on GPU nodes. */}}
{{- $gpu := .Values.agent.gpuNodes }}
{{- $label := dict "key" $gpu.label "values" (list "true") }}
{{- $split := or $gpu.runtimeClassName $gpu.podAnnotations }}
{{- range $onGpus := ternary (list false true) (list false) (not (empty $split)) }}
{{- $pod := append $me (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate")) }}
{{- if $split }}
{{- $pod = append $pod (merge (dict "operator" (ternary "In" "NotIn" $onGpus)) $label) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
{{ include "paceline.metadata" (list $ (ternary "agent-gpu" "agent" $onGpus)) }}
spec:
  selector:
    matchLabels: {{- include "paceline.selector" $me | nindent 6 }}
      {{- if $onGpus }}
      paceline.dev/nodes: gpu
      {{- end }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {{- include "paceline.podLabels" $me | nindent 8 }}
      {{- if $onGpus }}
        paceline.dev/nodes: gpu
      annotations: {{ toJson ($gpu.podAnnotations | default dict) }}
      {{- end }}
    spec:
      {{- include "paceline.pod" $pod | nindent 6 }}
      {{- with and $onGpus $gpu.runtimeClassName | default $.Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: agent
          {{- include "paceline.service" $ | nindent 10 }}
          args:
            - agent
            - --namespace={{ $.Release.Namespace }}
            - --node=$(NODE)
            - --address=$(ADDRESS)
            - --probe-interval-seconds={{ $.Values.agent.probeIntervalSeconds }}
            {{- if $.Values.agent.readHost }}
            - --sys=/host/sys
            {{- end }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # NVIDIA's runtime then shows it every GPU, for NVML only and with none allocated.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources: {{ toJson $.Values.agent.resources }}
          volumeMounts:
            - {name: state, mountPath: /paceline/state}
            {{- if $.Values.agent.readHost }}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            {{- end }}
      volumes:
        # Counts the restarts that the agent makes to get a GPU driver's library.
        - name: state
          emptyDir: {}
        {{- if $.Values.agent.readHost }}
        - name: sys
          hostPath: {path: /sys}
        {{- end }}
{{- end }}
