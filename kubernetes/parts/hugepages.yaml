---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    containers:
      - resources:
          limits:
            hugepages-2Mi: "${HUGEPAGES}"
