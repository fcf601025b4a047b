"""Encrypted connections on which both ends prove the job's key. Imports no other folder here."""
