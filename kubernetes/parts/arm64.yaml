---
apiVersion: v1
kind: PodTemplate
metadata: {name: both}
template:
  spec:
    tolerations:
      - {key: kubernetes.io/arch, operator: Equal, value: arm64, effect: NoSchedule}
