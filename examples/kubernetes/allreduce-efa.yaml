# The all-reduce benchmark on two nodes with eight GPUs each, over EFA on EKS.
# docs/clusters.md lists what it needs.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: ibsync-allreduce
spec:
  slotsPerWorker: 1  # One rank has all of a pod's GPUs.
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 2
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: registry.example.com/ibsync:0.1.0
              command:
                - mpirun
                - --allow-run-as-root
                - --bind-to
                - none
                - -x
                - IBSYNC_SERVER=ibsync-allreduce-worker-0.ibsync-allreduce:7000  # Rank 0's pod.
                - ibsync
                - bench
                - allreduce
                - --transport=verbs
                - --minbytes=8
                - --maxbytes=1G
                - --stepfactor=2
                - --ngpus=8
    Worker:
      replicas: 2
      template:
        spec:
          containers:
            - name: worker
              image: registry.example.com/ibsync:0.1.0
              command: [sh, -c, ssh-keygen -A && exec /usr/sbin/sshd -De]
              readinessProbe:
                tcpSocket: {port: 22}
              securityContext:
                capabilities:
                  add: [IPC_LOCK, SYS_CHROOT]  # To register memory, and for sshd.
              resources:
                limits:
                  nvidia.com/gpu: 8
                  vpc.amazonaws.com/efa: 4  # All that a p4d.24xlarge has.
                  hugepages-2Mi: 5120Mi
                  memory: 256Gi
              volumeMounts:
                - {name: key, mountPath: /root/.config/ibsync}
          volumes:
            - name: key
              secret: {secretName: ibsync-key, defaultMode: 256}
