"""Small tools that know nothing about replay buffers."""
