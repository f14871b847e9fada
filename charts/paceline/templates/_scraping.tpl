{{/* Relabelling, in the Prometheus Operator's spelling, for the monitors and the bundled server. */}}

{{- define "paceline.serviceLabels" -}}
- sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
  targetLabel: job
  replacement: paceline-$1
- {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- /* The operator's series name a job's namespace, which must not be taken for its own. */}}
- {regex: namespace, action: labeldrop}
{{- end }}

{{- define "paceline.workerLabels" -}}
- {targetLabel: job, replacement: paceline-worker}
- {sourceLabels: [__meta_kubernetes_namespace], targetLabel: namespace}
- {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: pod}
- {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- /* The last that the pod has counts. A TrainJob's JobSet has the TrainJob's name. */}}
{{- range list "paceline_dev_gang" "batch_kubernetes_io_job_name" "jobset_sigs_k8s_io_jobset_name" "paceline_dev_job" }}
- {sourceLabels: [__meta_kubernetes_pod_label_{{ . }}], regex: (.+), targetLabel: training_job}
{{- end }}
{{- end }}

{{/* A worker is a user's code: it can speak only of itself. */}}
{{- define "paceline.workerMetrics" -}}
- {sourceLabels: [__name__], regex: paceline_(worker|job|embedding|graph)_.*, action: keep}
{{- end }}

{{- define "paceline.asPrometheusSpellsIt" -}}
{{ . | replace "sourceLabels" "source_labels" | replace "targetLabel" "target_label" }}
{{- end }}
