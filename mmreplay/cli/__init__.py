"""The `mmreplay` command. This package only parses arguments, calls the library and prints the results."""
