"""Chat, training and eager ops on the slang device, beside their rivals."""
