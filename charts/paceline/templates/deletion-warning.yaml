{{- /* The API server itself prints this for `kubectl delete`. It refuses nothing, and calls nobody. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "paceline.clusterMetadata" (list . "deletion") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [paceline.dev], apiVersions: ["*"], resources: [trainingjobs], operations: [DELETE]}
  validations:
    - expression: "!has(oldObject.spec.outputs) || has(oldObject.spec.checkpoint)"
      messageExpression: >-
        'the logs, checkpoints and outputs of ' + oldObject.metadata.name + ' are deleted with it'
    - expression: "!has(oldObject.spec.checkpoint)"
      messageExpression: >-
        'the logs of ' + oldObject.metadata.name + ' are deleted with it, but not its files on the claim '
        + oldObject.spec.checkpoint.claimName + ', unless that was made for a job'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "paceline.clusterMetadata" (list . "deletion") }}
spec:
  policyName: paceline-deletion
  validationActions: [Warn]
