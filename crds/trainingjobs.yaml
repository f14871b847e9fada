# Generated from paceline_core.api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    singular: trainingjob
    shortNames:
    - tj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: State
      type: string
      jsonPath: .status.state
    - name: Workers
      type: integer
      jsonPath: .spec.workers
    - name: Active
      type: integer
      jsonPath: .status.active
    - name: Progress
      type: string
      jsonPath: .status.progress.done
    - name: Attempt
      type: integer
      jsonPath: .status.attempt.number
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.active
    schema:
      openAPIV3Schema:
        description: A gang of pods that train one model together.
        type: object
        required:
        - spec
        properties:
          spec:
            properties:
              workers:
                description: How many pods train. They start together or not at all. A change restarts
                  the gang, unless it has `minWorkers` and regroups.
                maximum: 4096
                minimum: 1
                type: integer
              template:
                properties:
                  metadata:
                    properties:
                      labels:
                        additionalProperties:
                          type: string
                        type: object
                        description: Labels for every worker.
                      annotations:
                        additionalProperties:
                          type: string
                        type: object
                        description: Annotations for every worker.
                    type: object
                    description: The pods' labels and annotations.
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    properties:
                      containers:
                        description: The pod's containers.
                        items:
                          properties:
                            name:
                              description: The container named `trainer`, or else the first, does the
                                training.
                              type: string
                            image:
                              description: The container's image.
                              minLength: 1
                              type: string
                            command:
                              items:
                                type: string
                              type: array
                              description: '`[python, train.py]` for one process a worker; `[torchrun,
                                train.py]` for several.'
                            args:
                              items:
                                type: string
                              type: array
                              description: Arguments that follow the command.
                            env:
                              items:
                                properties:
                                  name:
                                    description: The variable's name.
                                    maxLength: 1024
                                    type: string
                                  value:
                                    type: string
                                    description: Its value. Quote numbers.
                                required:
                                - name
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 2000
                              type: array
                              description: Environment variables. Those that carry ranks and addresses
                                are Paceline's to set.
                            resources:
                              properties:
                                requests:
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: object
                                  description: What is set aside for the container.
                                limits:
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                  type: object
                                  description: What the container may not exceed.
                              type: object
                              description: CPU, memory and GPUs for each worker.
                              x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          - image
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                        minItems: 1
                        type: array
                      terminationGracePeriodSeconds:
                        minimum: 0
                        type: integer
                        description: 'Time to save after SIGTERM. Default: 300 with `checkpoint` or `outputs`,
                          else 30.'
                    required:
                    - containers
                    type: object
                    x-kubernetes-validations:
                    - message: 'the trainer''s env may not set what Paceline sets: LOCAL_RANK, LOCAL_WORLD_SIZE,
                        MASTER_ADDR, NODE_RANK, PACELINE_ATTEMPT, PACELINE_JOB_UID, PET_MASTER_ADDR, PET_MASTER_PORT,
                        PET_NNODES, PET_NODE_RANK, PET_NPROC_PER_NODE, RANK, WORLD_SIZE'
                      rule: '(self.containers.exists(c, c.name == ''trainer'') ? self.containers.all(c,
                        !(c.name == ''trainer'') || (!has(c.env) || c.env.all(v, !(v.name in [''LOCAL_RANK'',
                        ''LOCAL_WORLD_SIZE'', ''MASTER_ADDR'', ''NODE_RANK'', ''PACELINE_ATTEMPT'', ''PACELINE_JOB_UID'',
                        ''PET_MASTER_ADDR'', ''PET_MASTER_PORT'', ''PET_NNODES'', ''PET_NODE_RANK'', ''PET_NPROC_PER_NODE'',
                        ''RANK'', ''WORLD_SIZE''])))) : (!has(self.containers[0].env) || self.containers[0].env.all(v,
                        !(v.name in [''LOCAL_RANK'', ''LOCAL_WORLD_SIZE'', ''MASTER_ADDR'', ''NODE_RANK'',
                        ''PACELINE_ATTEMPT'', ''PACELINE_JOB_UID'', ''PET_MASTER_ADDR'', ''PET_MASTER_PORT'',
                        ''PET_NNODES'', ''PET_NODE_RANK'', ''PET_NPROC_PER_NODE'', ''RANK'', ''WORLD_SIZE'']))))'
                    description: 'An ordinary pod spec: see `kubectl explain pod.spec`.'
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
                description: The pod that each worker runs.
              minWorkers:
                maximum: 4096
                minimum: 1
                type: integer
                description: 'The job may run with as few workers as this. Default: all.'
              processesPerWorker:
                maximum: 1024
                minimum: 1
                type: integer
                description: 'How many processes torchrun, accelerate or mpiexec starts in a pod. Default:
                  one for each GPU, else 1.'
              launcher:
                enum:
                - env
                - mpi
                type: string
                description: 'env, the default: run the command in each pod, with RANK, WORLD_SIZE, MASTER_*
                  and PET_* set. mpi: run it under the image''s mpiexec, once for each process.'
              workload:
                properties:
                  name:
                    pattern: ^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                    type: string
                    description: 'Names the kind of work. Default: derived from the image, command, resources
                      and script.'
                  gradientSize:
                    pattern: ^\+?([0-9]{1,32}(\.[0-9]{0,32})?|\.[0-9]{1,32})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: The size of the gradients that one step exchanges, such as 10Mi.
                  stateSize:
                    pattern: ^\+?([0-9]{1,32}(\.[0-9]{0,32})?|\.[0-9]{1,32})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'For a script that calls `shard_model`: its parameters, gradients and
                      optimiser''s state together, such as 70Gi. The job starts only on devices that hold
                      that between them.'
                  stepSeconds:
                    exclusiveMinimum: true
                    maximum: 86400
                    type: number
                    description: Compute time for one global batch on one typical device.
                    minimum: 0
                  balances:
                    type: boolean
                    description: 'The script gives its workers shares by speed, so even its first run
                      may mix GPU models. Default: true if the command has `-m paceline`.'
                type: object
                description: Hints for choosing nodes.
              devices:
                properties:
                  model:
                    maxLength: 100
                    pattern: '[A-Za-z0-9]'
                    type: string
                    description: Words of the GPU's name as `paceline nodes` prints it, such as H100 or
                      A100 80GB.
                  minMemory:
                    pattern: ^\+?([0-9]{1,32}(\.[0-9]{0,32})?|\.[0-9]{1,32})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: The least memory that each GPU must have.
                  minComputeCapability:
                    pattern: ^[0-9]{1,2}(\.[0-9])?$
                    type: string
                    description: The least CUDA compute capability, in quotes, such as "8.0".
                  mix:
                    default: auto
                    description: 'Whether one gang may mix GPU models. auto: only if the job balances
                      its batch, or divides its state by memory.'
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  prefer:
                    enum:
                    - fastest
                    - slowest
                    type: string
                    description: 'slowest: take the slowest model that has room, as for a shell. Default:
                      fastest.'
                type: object
                description: Which GPUs the job may use.
              checkpoint:
                properties:
                  claimName:
                    description: A PersistentVolumeClaim that all workers can mount at once.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  path:
                    maxLength: 255
                    minLength: 1
                    type: string
                    description: 'A folder in the claim, given to the script as PACELINE_CHECKPOINT_DIR.
                      Jobs that name one folder go on from each other''s checkpoints. Default: `status.folder`.'
                    x-kubernetes-validations:
                    - message: 'path must stay inside the claim: no leading / and no ..'
                      rule: '!self.startsWith(''/'') && !(''..'' in self.split(''/''))'
                required:
                - claimName
                type: object
                description: Where the script keeps its checkpoints.
              outputs:
                properties:
                  mountPath:
                    description: A folder of the trainer that is kept, in place of whatever the template
                      mounts there. Init containers find it in PACELINE_OUTPUTS_DIR.
                    maxLength: 255
                    pattern: ^/[^:]+$
                    type: string
                  size:
                    pattern: ^\+?([0-9]{1,32}(\.[0-9]{0,32})?|\.[0-9]{1,32})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$
                    x-kubernetes-int-or-string: true
                    description: 'Of the claim that is made for a job without `checkpoint`. Default: 50Gi.'
                required:
                - mountPath
                type: object
                description: 'What is kept across attempts and after the end: on the checkpoint claim,
                  or else on a claim of the default StorageClass that is deleted with the job.'
              after:
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: A job of the same namespace that must succeed first. If that fails or does
                  not exist, this one fails.
              runPolicy:
                properties:
                  backoffLimit:
                    default: 3
                    description: How often the gang, or a worker that failed alone, is started again after
                      a failure. Disruptions do not count.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  finalExitCodes:
                    items:
                      maximum: 255
                      minimum: 1
                      type: integer
                    maxItems: 255
                    type: array
                    description: A worker that exits with one of these fails the job at once.
                  freeExitCodes:
                    items:
                      maximum: 255
                      minimum: 1
                      type: integer
                    maxItems: 255
                    type: array
                    description: A worker that exits with one of these restarts the gang, and spends no
                      retry.
                  activeDeadlineSeconds:
                    maximum: 316224000
                    minimum: 1
                    type: integer
                    description: The job fails this long after it was created or last resumed. A wait
                      for `after` does not count.
                  timeLimitSeconds:
                    maximum: 316224000
                    minimum: 1
                    type: integer
                    description: The job saves and fails once all its attempts together have held nodes
                      for this long. Time in the queue does not count.
                  ttlSecondsAfterFinished:
                    maximum: 316224000
                    minimum: 0
                    type: integer
                    description: The job is deleted this long after it ends, unless its outputs would
                      go with it.
                  progressDeadlineSeconds:
                    maximum: 316224000
                    minimum: 60
                    type: integer
                    description: An attempt fails if the script has reported steps, and then reports none
                      for this long; or if some workers have exited, and the rest neither exit nor report
                      a step for this long. Leave room for evaluation and saving.
                  cleanPodPolicy:
                    default: Running
                    description: Which pods are deleted when the job ends. Running keeps those that have
                      exited, and so their logs.
                    enum:
                    - Running
                    - All
                    - None
                    type: string
                  suspend:
                    default: false
                    description: While true, the job has no pods.
                    type: boolean
                  cancel:
                    type: boolean
                    description: 'True ends the job for good: it fails with the reason Cancelled.'
                type: object
                x-kubernetes-validations:
                - message: an exit code cannot be in both finalExitCodes and freeExitCodes
                  rule: '!has(self.finalExitCodes) || !has(self.freeExitCodes) || !self.finalExitCodes.exists(code,
                    code in self.freeExitCodes)'
                default: {}
                description: Retries, deadlines and cleaning up.
            required:
            - workers
            - template
            type: object
            x-kubernetes-validations:
            - message: minWorkers must not exceed workers
              rule: '!has(self.minWorkers) || self.minWorkers <= self.workers'
            - message: 'launcher: mpi needs a `command` in the trainer container, to run under mpiexec'
              rule: '!has(self.launcher) || self.launcher != ''mpi'' || (self.template.spec.containers.exists(c,
                c.name == ''trainer'') ? self.template.spec.containers.all(c, !(c.name == ''trainer'')
                || (has(c.command) && size(c.command) > 0)) : (has(self.template.spec.containers[0].command)
                && size(self.template.spec.containers[0].command) > 0))'
            - message: template can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.template) == has(oldSelf.template) && (!has(self.template)
                || self.template == oldSelf.template))
            - message: processesPerWorker can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.processesPerWorker) == has(oldSelf.processesPerWorker)
                && (!has(self.processesPerWorker) || self.processesPerWorker == oldSelf.processesPerWorker))
            - message: launcher can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.launcher) == has(oldSelf.launcher) && (!has(self.launcher)
                || self.launcher == oldSelf.launcher))
            - message: workload can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.workload) == has(oldSelf.workload) && (!has(self.workload)
                || self.workload == oldSelf.workload))
            - message: devices can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.devices) == has(oldSelf.devices) && (!has(self.devices)
                || self.devices == oldSelf.devices))
            - message: checkpoint can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.checkpoint) == has(oldSelf.checkpoint) && (!has(self.checkpoint)
                || self.checkpoint == oldSelf.checkpoint))
            - message: outputs can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.outputs) == has(oldSelf.outputs) && (!has(self.outputs)
                || self.outputs == oldSelf.outputs))
            - message: after can change only while the job is suspended (runPolicy.suspend)
              rule: oldSelf.runPolicy.suspend || (has(self.after) == has(oldSelf.after) && (!has(self.after)
                || self.after == oldSelf.after))
            description: What to run.
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this status describes.
              state:
                type: string
                description: Pending, Queued, Starting, Running, Restarting, Suspended, Succeeded or Failed.
              conditions:
                items:
                  properties:
                    type:
                      description: Created, Scheduled, Running, Restarting, Suspended, Succeeded or Failed.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                description: What holds of the job, and why.
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              folder:
                type: string
                description: The job's own folder on its claim, which no later job of this name gets.
                  If absent, its name.
              startTime:
                format: date-time
                type: string
                description: When the job was first seen or last resumed, or its wait for `after` ended.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              active:
                type: integer
                description: How many workers are running.
              failures:
                type: integer
                description: How many retries were spent, on attempts that failed and on workers that
                  failed alone.
              serviceSeconds:
                type: integer
                description: How long the attempts that have ended ran.
              progress:
                properties:
                  step:
                    type: integer
                    description: Steps done.
                  totalSteps:
                    type: integer
                    description: The step at which training ends.
                  savedStep:
                    type: integer
                    description: The step of the newest checkpoint.
                  done:
                    type: string
                    description: The step as a percentage of the total.
                  secondsLeft:
                    type: integer
                    description: The time to the end at the present speed.
                type: object
                description: What the script last reported, if it uses the runtime.
              attempt:
                properties:
                  number:
                    description: Counts from 0.
                    type: integer
                  specDigest:
                    description: Identifies the size and template from which the pods are made.
                    type: string
                  quota:
                    type: string
                    description: The ResourceQuota that holds fewer pods than the job's `workers`.
                  size:
                    type: integer
                    description: How many pods that quota held when the attempt began.
                  workers:
                    items:
                      properties:
                        pod:
                          description: The pod's name.
                          type: string
                        uid:
                          description: The pod's UID.
                          type: string
                        node:
                          type: string
                          description: Where it runs.
                        finished:
                          type: boolean
                          description: Its trainer exited with 0, undisturbed.
                        exitTime:
                          format: date-time
                          type: string
                          description: When the operator first saw that its trainer had exited.
                        share:
                          type: number
                          description: Its part of the global batch, from 0 to 1, if the script uses `paceline.prepare`.
                        presence:
                          enum:
                          - Absent
                          - Joining
                          type: string
                          description: 'Absent: the pod has left, and the others train on. Joining: it
                            is a new pod that has not been seen to train yet. Unset for a member of the
                            gang.'
                        generation:
                          type: integer
                          description: Counts the pods that were made to join at this index, up to this
                            one.
                        releaseTime:
                          format: date-time
                          type: string
                          description: When the scheduler let such a pod start.
                        troubleTime:
                          format: date-time
                          type: string
                          description: Since when such a pod has been unable to start, or a member has
                            not answered.
                      required:
                      - pod
                      - uid
                      type: object
                    type: array
                    description: The gang in order of index, once all of its pods exist.
                  releaseTime:
                    format: date-time
                    type: string
                    description: When the scheduler let the gang start.
                  stepTime:
                    format: date-time
                    type: string
                    description: When a new step was last recorded.
                  troubleTime:
                    format: date-time
                    type: string
                    description: Since when a worker has been failing or unable to start.
                  idleTime:
                    format: date-time
                    type: string
                    description: Since when no GPU of its nodes has been at work.
                  regroups:
                    type: boolean
                    description: Whether single workers can leave and join, as the script last reported.
                      Unset if they never could.
                  shortTime:
                    format: date-time
                    type: string
                    description: Since when it has trained with fewer workers than it may, or without
                      worker 0.
                  verdict:
                    properties:
                      outcome:
                        description: Only Failed counts against `backoffLimit`.
                        enum:
                        - Succeeded
                        - Failed
                        - Disrupted
                        type: string
                      reason:
                        description: The cause, as one word for programs.
                        type: string
                      message:
                        description: The cause, for people.
                        type: string
                      time:
                        description: When the attempt ended.
                        format: date-time
                        type: string
                      worker:
                        type: integer
                        description: The index of the worker with which the trouble began, if that is
                          known.
                      node:
                        type: string
                        description: That worker's node.
                    required:
                    - outcome
                    - reason
                    - message
                    - time
                    type: object
                    description: How the attempt ended. It is stored before any pod is deleted.
                required:
                - number
                - specDigest
                type: object
                description: The current gang, or the last.
              history:
                items:
                  properties:
                    number:
                      description: Counts from 0.
                      type: integer
                    startTime:
                      format: date-time
                      type: string
                      description: When the scheduler let the gang start. Absent if it never did.
                    endTime:
                      description: When the attempt ended.
                      format: date-time
                      type: string
                    nodes:
                      items:
                        type: string
                      type: array
                      description: 'Where it ran: at most 16 nodes, in order of their first workers.'
                    outcome:
                      description: Only Failed counts against `backoffLimit`.
                      enum:
                      - Succeeded
                      - Failed
                      - Disrupted
                      type: string
                    reason:
                      description: Why it ended, as one word for programs.
                      type: string
                    message:
                      description: Why it ended, for people. A long message keeps its start and its end.
                      type: string
                    worker:
                      type: integer
                      description: The index of the worker with which the trouble began, if that is known.
                    node:
                      type: string
                      description: That worker's node.
                    savedStep:
                      type: integer
                      description: The step of the newest checkpoint, to which the next attempt goes back.
                    stepsLost:
                      type: integer
                      description: Steps that the script reported after that checkpoint.
                    step:
                      type: integer
                      description: The step at which it ended. Like the next four, from the summary that
                        a worker left.
                    loss:
                      type: number
                      description: The last loss that the script reported.
                    metrics:
                      additionalProperties:
                        type: number
                      type: object
                      description: The last values of the metrics that the script reported, by name.
                    stepSeconds:
                      type: number
                      description: The time per step towards its end.
                    evenStepSeconds:
                      type: number
                      description: An estimate of that time if every rank had had the same share.
                  required:
                  - number
                  - endTime
                  - outcome
                  - reason
                  - message
                  type: object
                type: array
                description: The last ten attempts that have ended, oldest first.
              departures:
                items:
                  properties:
                    attempt:
                      description: The number of the attempt, which went on.
                      type: integer
                    worker:
                      description: The worker's index.
                      type: integer
                    node:
                      type: string
                      description: Where it ran.
                    outcome:
                      description: Only Failed counts against `backoffLimit`.
                      enum:
                      - Failed
                      - Disrupted
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, for people. A long message keeps its start and its end.
                      type: string
                    time:
                      description: When the operator gave the pod up.
                      format: date-time
                      type: string
                    rejoinTime:
                      format: date-time
                      type: string
                      description: When a new pod was first seen to train in its place.
                  required:
                  - attempt
                  - worker
                  - outcome
                  - reason
                  - message
                  - time
                  type: object
                type: array
                description: The last twenty workers that left while the others trained on, oldest first.
            type: object
            description: How it is going.
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: 'metadata.name must have at most 63 characters: it labels the pods'
