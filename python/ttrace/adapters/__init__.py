"""What ttrace knows of each framework."""
