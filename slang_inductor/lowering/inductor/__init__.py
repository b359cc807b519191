"""Where this backend meets Inductor: settings, hooks, and what differs between releases."""
