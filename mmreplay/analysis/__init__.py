"""Tools for inspecting a store. They only read, use bounded memory, and work while writers are running."""
