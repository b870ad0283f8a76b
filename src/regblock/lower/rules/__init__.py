"""How each operation becomes steps. Every module here is loaded, and registers its rules."""
