"""Adapters for other libraries. Each module needs the extra of its own name."""
