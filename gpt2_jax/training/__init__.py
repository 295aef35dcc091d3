"""Starting, the loop, saving, resuming and reports."""
