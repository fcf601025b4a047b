"""Collectives as lists of moves, and plans for the engine. No I/O; imports only engine."""
