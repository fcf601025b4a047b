"""The flat buffer, the job that keeps it in step, and `IBSync`. Only `ibsync` exports."""
