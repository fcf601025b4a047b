"""RDMA devices, network interfaces and datagram channels. May import config and engine."""
