---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    containers:
      - resources:
          limits:
            "${RDMA_RESOURCE}": "${RDMA_PER_NODE}"
