"""Rendezvous, membership and launchers' environments. Private."""
