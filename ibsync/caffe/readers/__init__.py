"""Reading training data: databases, images and lists. Needs no torch."""
