"""`uwcql demo`."""
