"""Defines layouts, which say which fields of a row are its text and what counts in the loss."""
