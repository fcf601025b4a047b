"""The merge rule, and a solver's context on the flat buffer. Imports no torch."""
