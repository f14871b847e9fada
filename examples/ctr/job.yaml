# kubectl apply -f job.yaml    on a cluster
# paceline run job.yaml        as local processes
apiVersion: paceline.dev/v1alpha1
kind: TrainingJob
metadata:
  name: ctr
spec:
  workers: 2
  workload:
    name: ctr-deepfm
    gradientSize: 200Ki
    stepSeconds: 0.03
  template:
    spec:
      containers:
        - name: trainer
          image: localhost/paceline-train:dev
          workingDir: /examples/ctr
          # With no file it generates clicks. For a log, mount it and add its path.
          command: [python, train.py]
          resources:
            requests: {cpu: 300m, memory: 512Mi}
