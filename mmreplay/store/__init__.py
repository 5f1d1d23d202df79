"""Bytes on disk: maps, encodings, locks, the commit and recovery."""
