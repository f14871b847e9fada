{{- /* Helm renders the templates in reverse order of their names, so these errors come first. */}}
{{- if ne (int .Values.valuesRevision) 1 }}
{{- fail "these values are another version's, and lack this chart's defaults. Upgrade with --reset-then-reuse-values in place of --reuse-values, and leave valuesRevision out of your own values" }}
{{- end }}
{{- with .Values.leaderElection }}
{{- $renew := int .renewDeadlineSeconds }}
{{- if or (le (int .leaseDurationSeconds) $renew) (lt $renew (mul 2 .retryPeriodSeconds)) }}
{{- fail "leaderElection: renewDeadlineSeconds must be below leaseDurationSeconds, and at least twice retryPeriodSeconds" }}
{{- end }}
{{- end }}
