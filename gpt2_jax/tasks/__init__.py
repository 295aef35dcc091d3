"""How a trained model reads what it is given, which is how its training read each row."""
