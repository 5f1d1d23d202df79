"""The episode log: a file of labels, which writers append to, and a file of history, which commits append to."""
