groups:
  - name: paceline
    rules:
      - alert: PacelineStraggler
        # The straggler is the rank that waits least, in a job whose ranks wait much.
        expr: >-
          bottomk by (namespace, training_job) (1,
            sum by (namespace, training_job, node, rank) (rate(paceline_worker_time_seconds_total{phase="waiting"}[5m])))
          and on (namespace, training_job)
            avg by (namespace, training_job) (rate(paceline_worker_time_seconds_total{phase="waiting"}[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.training_job }} waits for rank {{ $labels.rank }} on {{ $labels.node }}"
          action: Run `paceline explain` on the job. Look at that node's load, its GPUs' clocks and the rank's data loading.
      - alert: PacelineLinkDegraded
        expr: >-
          max by (node) (paceline_link_bandwidth_bytes_per_second)
            < 0.5 * max by (node) (quantile_over_time(0.75, paceline_link_bandwidth_bytes_per_second[1d]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} receives at under half its usual speed from every peer"
          action: Check the node's network card, cable and switch port. New gangs already avoid it.
      - alert: PacelineGpuFailing
        expr: >-
          max by (node, gpu) (
            paceline_gpu_up == 0
            or increase(paceline_gpu_uncorrected_errors_total[1h]) > 0
            or paceline_gpu_throttled{reason!="power_cap"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is lost, too hot or has memory errors"
          action: Drain the node; jobs with checkpoints resume elsewhere. Then read `nvidia-smi -q` and the kernel's log there.
      - alert: PacelineNodeSuspected
        expr: max by (node) (label_replace(paceline_suspect_node, "node", "$1", "name", "(.*)"))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is under suspicion, so new gangs keep off it"
          action: Run `paceline nodes` for the evidence. Drain and repair the node, or lift the suspicion with `paceline nodes --clear NODE`.
      - alert: PacelineAgentSilent
        expr: min by (node) (up{job="paceline-agent"} == 0 or paceline_agent_collector_up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} does not answer, or one of its collectors fails"
          action: Read that agent's log. The node is still used, but ranks lower.
      - alert: PacelineJobStalled
        expr: >-
          time() - max by (namespace, training_job) (paceline_job_last_step_timestamp_seconds)
            > 600 + 10 * max by (namespace, training_job) (paceline_job_step_duration_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.training_job }} holds its nodes but makes no steps"
          action: Run `paceline logs` on the job. Delete its pods to restart it, and set progressDeadlineSeconds to have that done for you.
      - alert: PacelineGpusIdle
        expr: max by (node) (label_replace(paceline_scheduler_idle_gpus, "node", "$1", "name", "(.*)")) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Pods on {{ $labels.node }} hold GPUs that do no work"
          action: Run `paceline nodes`, and list that node's pods. A TeamQuota's suspendIdleAfterSeconds has such jobs suspended for you.
      - alert: PacelineSchedulerDown
        expr: absent(up{job="paceline-scheduler"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No Paceline scheduler answers, so no gang starts
          action: Run `paceline doctor`. Running jobs go on.
      - alert: PacelineOperatorDown
        expr: absent(up{job="paceline-operator"} == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No Paceline operator answers, so no job gets pods or is restarted
          action: Run `paceline doctor`. Running jobs go on.
