"""Every option and setting, and where a rank stands at its start. Imports no other part."""
