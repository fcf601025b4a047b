"""All-reduce and its kin, and the schedules that they follow."""
