"""Selectors, which pick ids, and views, which read around them. They know ids and links, not files."""
