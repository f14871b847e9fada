"""The metrics that the operator and the scheduler export."""

# The operator's, for each job that has not ended, labelled `namespace` and `training_job`.

STATE = "paceline_trainingjob_state"
ATTEMPT = "paceline_trainingjob_attempt"
FAILURES = "paceline_trainingjob_failures"
PREDICTED_STEP = "paceline_trainingjob_predicted_step_seconds"

SUSPECT_NODE = "paceline_suspect_node"
"""The operator's too. The label `name` is the node's, since `node` is where the operator runs."""

# The scheduler's.

WAITING = "paceline_scheduler_waiting_gangs"
WAIT_SECONDS = "paceline_scheduler_wait_seconds"
STARTS = "paceline_scheduler_starts_total"
EVICTIONS = "paceline_scheduler_evictions_total"
SWAPS = "paceline_scheduler_swaps_total"
MEASURED = "paceline_scheduler_measured_nodes"
PROMETHEUS_UP = "paceline_scheduler_prometheus_up"
IDLE_GPUS = "paceline_scheduler_idle_gpus"
GPU_UTILISATION = "paceline_scheduler_job_gpu_utilization_ratio"
CYCLE_SECONDS = "paceline_scheduler_cycle_duration_seconds"

# The scheduler's too, labelled `team`. The counters also have `namespace` and `model`.

TEAM_HELD = "paceline_team_device_seconds_total"
TEAM_BORROWED = "paceline_team_borrowed_device_seconds_total"
TEAM_COMPUTING = "paceline_team_computing_device_seconds_total"
TEAM_UNMEASURED = "paceline_team_unmeasured_device_seconds_total"
TEAM_IDLE = "paceline_team_idle_device_seconds_total"
TEAM_WAITED = "paceline_team_waited_device_seconds_total"
TEAM_GUARANTEED = "paceline_team_guaranteed_devices"
TEAM_WAITING = "paceline_team_waiting_devices"
