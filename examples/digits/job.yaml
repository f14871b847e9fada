# kubectl apply -f job.yaml    on a cluster
# paceline run job.yaml        as local processes
apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  workers: 3
  workload:
    name: digits-cnn
    gradientSize: 400Ki
    stepSeconds: 0.3
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/paceline-train:dev
          workingDir: /examples/digits
          command: [python, train.py]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
      # One worker a node, to show nodes of different speeds working together.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {paceline.dev/job: digits}
