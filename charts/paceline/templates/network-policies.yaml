{{- if .Values.networkPolicy.enabled }}
{{- $ours := dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "paceline")) }}
{{- $others := .Values.networkPolicy.readers }}
{{- if and .Values.prometheus.url (not $others) }}
{{- $others = list (dict "namespaceSelector" (dict)) }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "paceline.metadata" (list . "metrics") }}
spec:
  podSelector: {{ toJson $ours.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ prepend $others $ours | toJson }}
      ports: [{port: 8080}, {port: 9090}, {port: 3000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "paceline.metadata" (list . "probes") }}
spec:
  podSelector: &agents
    matchLabels: {{- include "paceline.selector" (list . "agent") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: [podSelector: *agents]
      ports: [{port: 9471}]
{{- end }}
