"""Choosing a device, and opening channels on it. Private."""
