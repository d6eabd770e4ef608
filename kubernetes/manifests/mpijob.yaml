---
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: "${JOB_NAME}"
spec:
  slotsPerWorker: ${RANKS_PER_NODE}
  sshAuthMountPath: /etc/busbw/ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    # The workers give their GPUs back. The launcher stays, with the Record in its log.
    cleanPodPolicy: Running
    # A second try that passed would hide the first.
    backoffLimit: 0
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: Never
      template: (launcher)
    Worker:
      replicas: ${NUM_NODES}
      restartPolicy: Never
      template: (worker)
