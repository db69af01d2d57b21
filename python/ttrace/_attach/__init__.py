"""Traces a script that does not call ttrace itself."""
