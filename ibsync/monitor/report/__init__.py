"""`ibsync report`: turns metrics files into one HTML page. May import the rest of monitor."""
