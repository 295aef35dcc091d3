"""A layout says which fields of a row are its text, and what of that is learned."""
