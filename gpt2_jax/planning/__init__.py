"""This package chooses how a run uses its devices, and says whether it fits."""
