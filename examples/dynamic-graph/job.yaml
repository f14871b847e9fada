# kubectl apply -f job.yaml    on a cluster
# paceline run job.yaml        as local processes
apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: dynamic-graph
spec:
  workers: 2
  workload:
    name: dynamic-graph-tgcn
    gradientSize: 32Ki
    stepSeconds: 0.08
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/paceline-train:dev
          workingDir: /examples/dynamic-graph
          command: [python, train.py]
          resources:
            requests: {cpu: 400m, memory: 512Mi}
      # One worker a node, to show nodes of different speeds working together.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {paceline.dev/job: dynamic-graph}
