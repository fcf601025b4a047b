# An EKS cluster with two EFA nodes: eksctl create cluster -f examples/kubernetes/eksctl-efa.yaml
apiVersion: eksctl.io/v1alpha5
kind: ClusterConfig
metadata:
  name: ibsync
  region: us-west-2
availabilityZones: [us-west-2a, us-west-2b]  # The control plane needs two.
managedNodeGroups:
  - name: system  # For the MPI Operator and the launchers.
    instanceType: m6i.large
    desiredCapacity: 1
  - name: workers
    instanceType: p4d.24xlarge
    desiredCapacity: 2
    volumeSize: 200
    availabilityZones: [us-west-2b]  # EFA's traffic stays within one zone.
    privateNetworking: true
    # Attaches the interfaces, installs their device plugin, and makes the security group that
    # allows all traffic to and from itself.
    efaEnabled: true
