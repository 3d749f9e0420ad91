"""Pictures: read, checked and measured in processes of their own."""
