"""Drop-in replacements for six common hand-written replay buffers: split, seeded, keyed, image, tensor and offline."""
