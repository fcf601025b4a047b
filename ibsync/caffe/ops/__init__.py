"""Blobs, CPU kernels, threads and memory limits. It imports no other folder of `caffe`."""
