---
apiVersion: v1
kind: PodTemplate
metadata: {name: both}
template:
  spec:
    nodeSelector:
      cloud.google.com/gke-accelerator: "${ACCELERATOR}"
---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  metadata:
    annotations:
      networking.gke.io/default-interface: eth0
      networking.gke.io/interfaces: '${GKE_INTERFACES}'
  spec:
    containers:
      - volumeMounts:
          - {name: nvidia, mountPath: /usr/local/nvidia, readOnly: true}
    volumes:
      - name: nvidia
        hostPath: {path: /home/kubernetes/bin/nvidia, type: Directory}
