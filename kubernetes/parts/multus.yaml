---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  metadata:
    annotations:
      k8s.v1.cni.cncf.io/networks: "${MULTUS_NETWORKS}"
