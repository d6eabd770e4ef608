---
apiVersion: v1
kind: PodTemplate
metadata: {name: both}
template:
  spec:
    imagePullSecrets:
      - name: "${IMAGE_PULL_SECRET}"
