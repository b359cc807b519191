"""Which thread touches which element, and how that is chosen."""
