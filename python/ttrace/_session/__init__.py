"""What spans the steps of a run: its folder, its failures and the live check."""
