"""Snapshots in an object store, such as S3. docs/format.md describes their layout."""
