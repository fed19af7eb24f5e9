"""What `inspect` and `report` say of datasets and runs."""
