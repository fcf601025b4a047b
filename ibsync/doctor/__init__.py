"""Checks a machine, and the links between several, before a job runs on them. Private."""
