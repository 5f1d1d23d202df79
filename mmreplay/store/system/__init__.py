"""Files, memory maps and locks. This is the only part of the package that makes special calls to the kernel."""
