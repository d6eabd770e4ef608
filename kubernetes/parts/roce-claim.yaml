---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: "${JOB_NAME}-job-roce"
spec:
  spec:
    devices:
      requests:
        - name: roce
          exactly:
            deviceClassName: roce.networking.k8s.aws
            allocationMode: ExactCount
            count: ${RDMA_PER_NODE}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    resourceClaims:
      - {name: roce, resourceClaimTemplateName: "${JOB_NAME}-job-roce"}
    containers:
      - resources:
          claims:
            - name: roce
