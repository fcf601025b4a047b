"""Arguments and exit statuses of the two commands. Private."""
