"""What a rank, its solvers and the leader exchange. It imports no other folder of `train`."""
