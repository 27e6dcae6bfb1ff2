"""Takes grants from accounts for this process's runs, and gives them back."""
