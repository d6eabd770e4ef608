---
apiVersion: v1
kind: PodTemplate
metadata: {name: both}
template:
  spec:
    nodeSelector:
      node.kubernetes.io/instance-type: "${INSTANCE_TYPE}"
