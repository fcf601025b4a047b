"""Caffe's file formats and settings. It imports neither torch nor another folder of `caffe`."""
