{{- with .Values.kubeflow }}
{{- if .enabled }}
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
{{ include "paceline.clusterMetadata" (list $ "torch") }}
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      failurePolicy: {maxRestarts: 3}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              # A rank that restarts alone never meets the others again, so the JobSet restarts all.
              backoffLimit: 0
              # An eviction is no failure: the Job makes new pods, and they queue again.
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
              template:
                metadata:
                  labels: {paceline.dev/gang: trainjob}
                  annotations: {paceline.dev/gang-size: job}
                spec:
                  schedulerName: paceline
                  schedulingGates: [{name: paceline.dev/gang}]
                  restartPolicy: Never
                  # Time to save, when its devices are taken back.
                  terminationGracePeriodSeconds: 300
                  containers:
                    - name: node
                      image: {{ quote .image }}
                      env:
                        - {name: PACELINE_METRICS_PORT, value: "9464"}
                        - {name: PACELINE_TERMINATION_LOG, value: /dev/termination-log}
                        - {name: PET_SHUTDOWN_TIMEOUT, value: "300"}
                      ports: [{name: paceline, containerPort: 9464}]
                      volumeMounts: [{name: paceline-shm, mountPath: /dev/shm}]
                  volumes: [{name: paceline-shm, emptyDir: {medium: Memory}}]
{{- end }}
{{- end }}
