"""What both modes need to know of a user's model. Imports no other folder here."""
