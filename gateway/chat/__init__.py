"""What turns a conversation into a prompt, and the raw text of a model back into a message."""
