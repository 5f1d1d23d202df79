"""The `mmreplay` command: it parses arguments and prints."""
