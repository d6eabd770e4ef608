---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: "${JOB_NAME}"
  labels:
    trainer.kubeflow.org/framework: mpi
spec:
  mlPolicy:
    # Trainer starts this many launchers. The TrainJob has the number of workers.
    numNodes: 1
    mpi:
      mpiImplementation: OpenMPI
      numProcPerNode: ${RANKS_PER_NODE}
      runLauncherAsNode: false
      sshAuthMountPath: /etc/busbw/ssh
  template:
    spec:
      network:
        enableDNSHostnames: true
        publishNotReadyAddresses: true
      successPolicy:
        operator: All
        targetReplicatedJobs: [launcher]
      replicatedJobs:
        - name: node
          template:
            spec:
              backoffLimit: 0
              template: (worker)
        - name: launcher
          dependsOn:
            - {name: node, status: Ready}
          template:
            metadata:
              labels:
                # This is the container that gets the TrainJob's args.
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template: (launcher)
---
apiVersion: v1
kind: PodTemplate
metadata: {name: both}
template:
  spec:
    restartPolicy: Never
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: "${JOB_NAME}"
spec:
  runtimeRef:
    apiGroup: trainer.kubeflow.org
    kind: TrainingRuntime
    name: "${JOB_NAME}"
  trainer:
    numNodes: ${NUM_NODES}
