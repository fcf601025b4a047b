"""`ibsync report`: metrics files to one HTML page."""
