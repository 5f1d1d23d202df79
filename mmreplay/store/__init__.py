"""A store on disk. There is a module for each stage of its life: opening, append, commit, reading and recovery."""
