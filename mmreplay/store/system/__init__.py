"""Files, maps and locks. This is the only package that knows the operating system."""
