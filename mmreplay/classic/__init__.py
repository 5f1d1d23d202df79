"""Drop-in replacements for five common hand-written replay buffers: split, keyed, image, tensor and offline."""
