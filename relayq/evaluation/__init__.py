"""How good a built module is on the user's own data."""
