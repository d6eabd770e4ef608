---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    containers:
      - resources:
          limits:
            vpc.amazonaws.com/efa: "${EFA_PER_NODE}"
