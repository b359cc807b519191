"""What the compiler did with a function, for people to read."""
