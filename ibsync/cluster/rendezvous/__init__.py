"""How ranks are admitted to a job. May import `tcp` and `membership`."""
