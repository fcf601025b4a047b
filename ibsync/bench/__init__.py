"""The benchmarks that `ibsync bench` runs. May import every part but cli and doctor."""
