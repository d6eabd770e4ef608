---
apiVersion: v1
kind: PodTemplate
metadata: {name: worker}
template:
  metadata:
    annotations:
      devices.gke.io/container.tcpxo-daemon: |
        - path: /dev/nvidia0
        - path: /dev/nvidia1
        - path: /dev/nvidia2
        - path: /dev/nvidia3
        - path: /dev/nvidia4
        - path: /dev/nvidia5
        - path: /dev/nvidia6
        - path: /dev/nvidia7
        - path: /dev/nvidiactl
        - path: /dev/nvidia-uvm
        - path: /dev/dmabuf_import_helper
  spec:
    initContainers:
      - name: tcpxo-daemon
        image: "${TCPXO_DAEMON_IMAGE}"
        restartPolicy: Always
        # The image's script is not executable.
        command: [/bin/sh, -c, 'chmod +x "$0" && exec "$0" "$@"']
        args: [/fts/entrypoint_rxdm_container.sh, --num_hops=2, --num_nics=8]
        env:
          - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
        securityContext:
          capabilities:
            add: [NET_ADMIN, NET_BIND_SERVICE]
        volumeMounts:
          - {name: nvidia, mountPath: /usr/local/nvidia, readOnly: true}
          - {name: sys, mountPath: /hostsysfs}
          - {name: proc-sys, mountPath: /hostprocsysfs}
    containers:
      - volumeMounts:
          - {name: aperture, mountPath: /dev/aperture_devices}
    volumes:
      - name: sys
        hostPath: {path: /sys, type: Directory}
      - name: proc-sys
        hostPath: {path: /proc/sys, type: Directory}
      - name: aperture
        hostPath: {path: /dev/aperture_devices, type: Directory}
