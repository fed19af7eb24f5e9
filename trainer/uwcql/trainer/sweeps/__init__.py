"""`uwcql sweep`: many runs from one plan, and their table and curves."""
