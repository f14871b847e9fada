# Generated from paceline_core.api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: teamquotas.paceline.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: paceline.dev
  scope: Cluster
  names:
    kind: TeamQuota
    plural: teamquotas
    singular: teamquota
    shortNames:
    - tq
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Used
      type: integer
      jsonPath: .status.used
    - name: Borrowed
      type: integer
      jsonPath: .status.borrowed
    - name: Waiting
      type: integer
      jsonPath: .status.waiting
    - name: Valid
      type: string
      jsonPath: .status.conditions[?(@.type=="Valid")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: The GPUs that a team is promised, and the most that it may hold.
        type: object
        required:
        - spec
        properties:
          spec:
            properties:
              namespaces:
                description: The team's namespaces. One that several TeamQuotas name belongs to the oldest.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 1000
                minItems: 1
                type: array
                x-kubernetes-list-type: set
              guaranteed:
                items:
                  properties:
                    model:
                      maxLength: 100
                      pattern: '[A-Za-z0-9]'
                      type: string
                      description: 'Words of a GPU''s name as `paceline nodes` prints it, such as H100
                        or A100 80GB. Default: any model.'
                    count:
                      description: How many devices.
                      maximum: 1000000
                      minimum: 0
                      type: integer
                  required: &id001
                  - count
                  type: object
                maxItems: 32
                type: array
                description: The team gets these whenever it asks, and others borrow them while they are
                  idle. The entries add up.
              limit:
                items:
                  properties:
                    model:
                      maxLength: 100
                      pattern: '[A-Za-z0-9]'
                      type: string
                      description: 'Words of a GPU''s name as `paceline nodes` prints it, such as H100
                        or A100 80GB. Default: any model.'
                    count:
                      description: How many devices.
                      maximum: 1000000
                      minimum: 0
                      type: integer
                  required: *id001
                  type: object
                maxItems: 32
                type: array
                description: No gang starts that would take the team past any of these.
              weight:
                default: 1
                description: The team's part of what is left over, relative to the other teams' weights.
                maximum: 1000000
                minimum: 0.001
                type: number
              exemptPods:
                type: boolean
                description: True keeps its pods that are in no gang from being evicted for another team's
                  guarantee.
              maxTimeSeconds:
                maximum: 316224000
                minimum: 1
                type: integer
                description: The most time that each of its TrainingJobs may spend on nodes, whatever
                  their own limit.
              suspendIdleAfterSeconds:
                maximum: 316224000
                minimum: 600
                type: integer
                description: 'A TrainingJob whose GPUs are all idle for this long is suspended. Default:
                  never.'
            required:
            - namespaces
            type: object
            description: What it is promised.
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this status describes.
              used:
                type: integer
                description: Devices that the team's pods hold.
              borrowed:
                type: integer
                description: Those of them that its guarantee does not cover.
              waiting:
                type: integer
                description: Devices that its waiting gangs ask for.
              waitingGangs:
                type: integer
                description: How many of its gangs are in the queue.
              models:
                items:
                  properties:
                    model:
                      description: The GPU's name.
                      type: string
                    used:
                      description: Devices that the team's pods hold.
                      type: integer
                    borrowed:
                      description: Those of them that its guarantee does not cover.
                      type: integer
                  required:
                  - model
                  - used
                  - borrowed
                  type: object
                type: array
                description: What it holds of each model.
              recentlyBorrowed:
                type: number
                description: The speed of what it borrows, in V100s, averaged with a half-life of six
                  hours.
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
                description: Valid is False while the spec contradicts the cluster or another TeamQuota.
            type: object
            description: What it holds.
