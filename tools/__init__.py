"""These scripts are not installed. CONTRIBUTING.md says what each kind is for."""
