"""Checks one kernel against another, in this process."""
