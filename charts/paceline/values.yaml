# The Dockerfile's control-plane target. Build it, push it to your registry and name it here.
image:
  repository: localhost/paceline
  tag: dev
  pullPolicy: IfNotPresent
  # Those that you built it for, such as [amd64]. Other nodes get none of Paceline's pods.
  # Empty means all.
  architectures: []
imagePullSecrets: []

# Where the operator, the scheduler and Prometheus run. The agent has its own.
nodeSelector: {}
tolerations: []
# For all of Paceline's pods, so that a job of high priority cannot crowd them out.
priorityClassName: ""
# For all of Paceline's pods. Agents must reach each other directly, and not through a mesh's proxy.
podLabels: {sidecar.istio.io/inject: "false"}

networkPolicy:
  enabled: true
  # Who else may read the services' metrics, Prometheus and Grafana, as NetworkPolicy peers.
  # With a Prometheus of your own and none named here, any pod may read the services' metrics.
  readers: []

# For the operator, the planner and kube-scheduler. Each time must be shorter than the one above it.
leaderElection:
  # How long a standby waits for a leader that has died.
  leaseDurationSeconds: 30
  # A leader stands by after this long without a renewal. It keeps its Lease while each request to
  # the API server takes under half of this, less a second.
  renewDeadlineSeconds: 24
  retryPeriodSeconds: 2

operator:
  # Copy the end of workers' logs into a ConfigMap beside their job before their pods are deleted.
  # The operator may then read any pod's log, and delete ConfigMaps.
  keepLogs: true
  # One leads; the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}

scheduler:
  replicas: 2
  # shortest: least predicted time left first, with ageing. fifo: oldest first.
  queueOrder: shortest
  # What stopping a gang and starting it again costs. A job is moved only to gain several times this.
  restartSeconds: 60
  # Show gangs that do not fit as unschedulable pods, so that a node autoscaler adds nodes.
  autoscaling: false
  # A gang whose workers are not all on nodes after this long goes back to the queue.
  bindSeconds: 60
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  kubeScheduler:
    image:
      repository: registry.k8s.io/kube-scheduler
      # Empty follows the cluster's version.
      tag: ""
    # More flags, such as the --feature-gates that your cluster's own kube-scheduler has.
    extraArgs: []
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 2Gi}

kubeflow:
  # Install the ClusterTrainingRuntime `paceline-torch`. Kubeflow Trainer must be installed first.
  enabled: false
  # For TrainJobs that name no image: the Dockerfile's train target.
  image: localhost/paceline-train:dev

agent:
  # Each probe costs about a tenth of a second of one core and of one link.
  probeIntervalSeconds: 60
  # Mount the node's /sys, read-only, to see its network cards, RDMA ports and cgroups.
  # Pod Security `baseline` and OpenShift forbid this; without it, the agent still probes.
  readHost: true
  # For the agents of all nodes. Where only some have that runtime, use gpuNodes.
  runtimeClassName: ""
  # To see GPUs without taking one, an agent needs NVIDIA's container toolkit. Unless that is the
  # nodes' default runtime, set one of the last two. GPU nodes then get a DaemonSet of their own.
  gpuNodes:
    # Those nodes have this label, with the value "true".
    label: nvidia.com/gpu.present
    runtimeClassName: ""
    podAnnotations: {}
  nodeSelector: {}
  tolerations:
    - operator: Exists
  resources:
    # No CPU limit: the probe would measure that, and not the node.
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 256Mi}

prometheus:
  # Set this to use your own Prometheus in place of the bundled one.
  url: ""
  # A Secret in this namespace with any of: token; username and password; tenant; ca.crt; tls.crt
  # and tls.key.
  secretName: ""
  # PodMonitors and alerts for the Prometheus Operator, with the labels that your Prometheus selects.
  monitors:
    enabled: false
    labels: {}
    # For a Prometheus that confines each monitor to its own namespace, as OpenShift's does: the
    # namespaces in which jobs run. Each gets a PodMonitor for workers.
    workerNamespaces: []
  scrapeIntervalSeconds: 15
  # The rest is for the bundled one. Where it sends alerts, each as HOST:PORT.
  alertmanagers: []
  # RBAC subjects who may read it through the API server, as `paceline top` and others do. They see
  # every namespace's jobs.
  viewers: []
  image:
    repository: docker.io/prom/prometheus
    tag: v3.5.0
  # History is kept only as long as the pod lives. The scheduler needs none, and the record of usage
  # is kept elsewhere.
  retention: 2d
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 2Gi}

grafana:
  # On the ConfigMap of dashboards, for the sidecar of a Grafana that you run.
  dashboardLabels: {grafana_dashboard: "1"}
  # Run a read-only Grafana beside the bundled Prometheus.
  enabled: false
  image:
    repository: docker.io/grafana/grafana
    tag: 12.1.0
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}

# Not a setting. It rises when the chart gains a value, so that `helm upgrade --reuse-values`, which
# would leave that value unset, is refused.
valuesRevision: 1
