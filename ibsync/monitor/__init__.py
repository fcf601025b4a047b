"""Turns counters and events into log lines, metrics and pictures. Imports no other part."""
