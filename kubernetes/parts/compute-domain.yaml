---
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: "${JOB_NAME}-job"
spec:
  # Newer drivers also take 0. Older ones need the count.
  numNodes: ${NUM_NODES}
  channel:
    resourceClaimTemplate:
      name: "${JOB_NAME}-job-imex"
---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    resourceClaims:
      - {name: imex, resourceClaimTemplateName: "${JOB_NAME}-job-imex"}
    containers:
      - resources:
          claims:
            - name: imex
