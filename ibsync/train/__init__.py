"""`ib-train`'s run, from its solver processes to the last snapshot.

The modules here run in the rank's own process. They may import all but `library`, `doctor`, `bench`
and `cli`.
"""
