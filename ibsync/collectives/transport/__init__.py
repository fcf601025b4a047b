"""A group's links over shared memory, TCP and verbs. Imports nothing else of collectives."""
