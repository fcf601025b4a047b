"""What ranks settle through their leader: leases, calls and joiners' state. Needs no torch."""
