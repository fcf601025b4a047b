"""Caffe's files, layers, nets, data and update rules, on torch. Of ibsync it imports `engine`."""
