"""A rank's life in a job, and the two data paths. May import all but `caffe` and the front ends."""
