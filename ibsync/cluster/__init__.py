"""Who is in a job, and a handle on them that knows no data path. May import `config`."""
