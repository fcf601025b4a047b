"""`ibsync doctor --full`: small real jobs on a cluster, and the file that reports on them."""
