---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  spec:
    containers:
      - volumeMounts:
          - {name: gib, mountPath: /usr/local/gib, readOnly: true}
    volumes:
      - name: gib
        hostPath: {path: /home/kubernetes/bin/gib, type: Directory}
