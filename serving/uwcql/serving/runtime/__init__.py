"""Running one policy file, with its episodes' memory and their alarms."""
