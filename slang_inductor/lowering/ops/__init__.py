"""The ATen ops that we lower ourselves, and those that we send back to ATen."""
