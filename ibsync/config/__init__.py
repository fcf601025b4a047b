"""Options, devices and launchers: what a rank is told at its start. Imports no other part."""
