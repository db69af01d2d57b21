"""How the ranks of a traced job talk to one another."""
