"""Turns counters into log lines and metrics. Private."""
