"""What earlier releases left on disk must still be read. `python -m tests.golden` adds the missing archives."""
