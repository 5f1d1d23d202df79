"""Looking inside a store. All of it only reads, in bounded memory, while writers go on."""
