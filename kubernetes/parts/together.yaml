---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    affinity:
      podAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: "${TOPOLOGY_KEY}"
            labelSelector:
              matchLabels: {busbw/job: "${JOB_NAME}", busbw/role: worker}
