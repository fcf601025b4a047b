# The all-reduce benchmark on two nodes with eight GPUs each, over InfiniBand or RoCE.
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
        metadata:
          annotations:
            # RoCE needs an address on the adapter, and so does multicast on InfiniBand.
            k8s.v1.cni.cncf.io/networks: rdma-network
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
                  rdma/rdma_shared_device_a: 1  # As your RDMA device plugin names it.
                  memory: 256Gi
              volumeMounts:
                - {name: key, mountPath: /root/.config/ibsync}
          volumes:
            - name: key
              secret: {secretName: ibsync-key, defaultMode: 256}
