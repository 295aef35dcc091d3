"""This package starts a run, loops over its updates, and saves, resumes and reports it."""
