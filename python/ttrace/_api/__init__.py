"""The public functions. Importing them imports no torch."""
