"""Work on a whole store: reading it in blocks, copying and salvaging it, and creating outputs atomically."""
