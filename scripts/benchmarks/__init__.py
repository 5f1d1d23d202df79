"""Each module's `run(folder)` yields rows that compare mmreplay with a peer, measured in turns in one process."""
