# Trains /data/solver.prototxt on three pods that may be killed or moved at any time. It needs no
# operator, no RDMA and no folder that all pods can write. docs/clusters.md lists what it needs.
apiVersion: v1
kind: Service
metadata:
  name: ibsync
spec:
  clusterIP: None  # Gives each pod a name that follows it: ibsync-0.ibsync.
  publishNotReadyAddresses: true
  selector: {app: ibsync}
  ports:
    - {name: control, port: 7000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ibsync
spec:
  serviceName: ibsync
  replicas: 3  # As many as there are peers below.
  podManagementPolicy: Parallel  # The job forms only when all have started.
  selector:
    matchLabels: {app: ibsync}
  template:
    metadata:
      labels: {app: ibsync}
    spec:
      enableServiceLinks: false  # No variable but those below may start with IBSYNC_.
      terminationGracePeriodSeconds: 60  # To hand the work over, or for the last snapshot.
      containers:
        - name: train
          image: registry.example.com/ibsync:0.1.0
          command:
            - ib-train
            - ibsync-0.ibsync,ibsync-1.ibsync,ibsync-2.ibsync
            - "7000"
            - /data/solver.prototxt
            - --set=snapshot_prefix=/state/snapshots/net
            - --set=snapshot=1000
            - --keep-snapshots=3
            - --metrics=/state/metrics.jsonl
          env:
            - name: IBSYNC_KEY
              valueFrom:
                secretKeyRef: {name: ibsync-key, key: key}
            - {name: XDG_STATE_HOME, value: /state}  # Where a rank remembers the job's members.
          resources:
            limits:
              nvidia.com/gpu: 1
              memory: 32Gi
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: ibsync-data, readOnly: true}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
