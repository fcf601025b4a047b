"""How ranks find, form and join a job. May import `tcp` and `membership`."""
