"""The decoding engine, and how it draws each token."""
