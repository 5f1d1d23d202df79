"""What the recorders for Gymnasium and PettingZoo are made of."""
