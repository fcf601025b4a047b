"""The agreed list of ranks: its protocol, and the node that runs it. May import `tcp`."""
