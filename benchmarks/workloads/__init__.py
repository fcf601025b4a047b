"""The training runs by which the merge rule is judged."""
