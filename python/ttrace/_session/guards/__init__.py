"""What keeps a run of a check from touching the user's checkpoints."""
