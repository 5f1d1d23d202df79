"""Five common hand-written replay-buffer interfaces, a module each: split, keyed, image, tensor and offline."""
