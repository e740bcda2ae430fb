"""One copy of a dataset for all the processes of a machine."""
